"""From a model's name, as people type it or logs hold it, to its entry in a policy."""

import os
import re
from typing import Any

from kenroute.models.prices import listed_price, provider_of

# By the price table's id: the OpenAI-compatible endpoint, and the variable in which its own SDK looks for the key.
PROVIDERS: dict[str, tuple[str, str | None]] = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "google": ("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "deepseek": ("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "x-ai": ("https://api.x.ai/v1", "XAI_API_KEY"),
    "cohere": ("https://api.cohere.ai/compatibility/v1", "COHERE_API_KEY"),
    "moonshotai": ("https://api.moonshot.ai/v1", "MOONSHOT_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "together": ("https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "fireworks": ("https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    "cerebras": ("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "ollama": ("http://localhost:11434/v1", None),
}
FORMS = (
    f"Write it as PROVIDER/NAME ({', '.join(PROVIDERS)}), as NAME@URL for any OpenAI-compatible server, "
    "or as hf/REPO or FILE.gguf for a local model"
)
FREE = {"input_per_million": 0.0, "output_per_million": 0.0}
_SPELLINGS = {"gemini": "google", "xai": "x-ai", "grok": "x-ai", "moonshot": "moonshotai", "ollama_chat": "ollama"}
_SPELLINGS |= {"together_ai": "together", "togetherai": "together", "fireworks_ai": "fireworks"}
_PREFIXED = re.compile(r"([\w-]+)(?:/|:(?:chat:|messages:|responses:)?)(.+)")  # with colons, as promptfoo writes it
_AT_URL = re.compile(r"(.+?)@(https?://.+)")
_DATE = re.compile(r"(?:[-@]20\d\d-?\d\d-?\d\d|-latest)$")
Entry = dict[str, Any]


def model_entry(given: str, *, logged: bool = False) -> Entry:
    """It has a `url` if the provider is known, and a `price` if the table has one."""
    if given.endswith(".gguf") and not logged:
        return {"gguf": os.path.abspath(given)}
    if given.startswith("hf/") and not logged:
        return {"hf": given.removeprefix("hf/")}
    if placed := _AT_URL.fullmatch(given):
        name, url = placed.groups()
        key = next((key for known, key in PROVIDERS.values() if known == url.rstrip("/")), None)
        return _entry(name, url, key, listed_price(name, url))
    provider, name = _split(given)
    # In a gateway's log, openai/ stands for any compatible server, so the prompts must not go to OpenAI unasked.
    if logged and provider in ("openai", "google") and not listed_price(name, PROVIDERS[provider][0]):
        provider, name = None, given
    elif provider is None and "/" not in name:
        provider = provider_of(name)
    if provider not in PROVIDERS:
        return _entry(given, None, None, listed_price(given))
    url, key = PROVIDERS[provider]
    if provider == "ollama":
        return {"url": url, "name": name, "price": FREE}
    price = listed_price(name, url)
    return _entry(name, os.environ.get("OPENAI_BASE_URL") or url if provider == "openai" else url, key, price)


def label_of(given: str) -> str:
    """A name for the model in a policy, which allows no @ and 80 characters."""
    if placed := _AT_URL.fullmatch(given):
        given = placed[1]
    elif given.endswith(".gguf") or given.startswith("hf/"):
        given = os.path.basename(given).removesuffix(".gguf")
    return " ".join(given.replace("@", "-").split())[-80:].strip()


def family_of(given: str) -> str:
    """The same for gpt-4o, openai/gpt-4o and gpt-4o-2024-08-06."""
    placed = _AT_URL.fullmatch(given)
    return _DATE.sub("", _split(placed[1] if placed else given)[1]).lower()


def _split(given: str) -> tuple[str | None, str]:
    found = _PREFIXED.fullmatch(given)
    provider = _SPELLINGS.get(found[1], found[1]) if found else None
    is_tag = bool(found) and given.count(":") == 1 and re.fullmatch(r"\w+:(?:latest|[\d.]+b\S*)", given)  # mistral:7b
    return (provider, found[2]) if found and provider in PROVIDERS and not is_tag else (None, given)


def _entry(name: str, url: str | None, key: str | None, price: Any) -> Entry:
    entry = {"url": url, "name": name, "api_key_env": key, "price": price and price.model_dump(exclude_none=True)}
    return {field: value for field, value in entry.items() if value}
