"""From a model's name, as people type it or logs hold it, to its entry in a policy."""

import os
import re
from urllib.parse import urlsplit

from kenroute.models.prices import Price, listed_price, listing_of
from kenroute.records import Json, filled, without

# By the price table's id: the endpoint, and the variable in which its own SDK looks for the key.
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
ELSEWHERE = "other"  # the provider of a call that went to a server that is not among them
FREE = {"input_per_million": 0.0, "output_per_million": 0.0}
_SPELLINGS = {"gemini": "google", "xai": "x-ai", "grok": "x-ai", "moonshot": "moonshotai", "ollama_chat": "ollama"}
_SPELLINGS |= {"together_ai": "together", "togetherai": "together", "fireworks_ai": "fireworks"}
_HOSTS = {urlsplit(url).hostname: provider for provider, (url, key) in PROVIDERS.items() if key}
_PREFIXED = re.compile(r"([\w-]+)(?:/|:(?:chat:|messages:|responses:)?)(.+)")  # with colons, as promptfoo writes it
_AT_URL = re.compile(r"(.+?)@(https?://.+)")
_DATE = re.compile(r"(?:[-@]20\d\d-?\d\d-?\d\d|-latest)$")


def model_entry(given: str) -> Json:
    """For a name that the user gave. It has a `url` if the provider is known. Its price stays in the table."""
    if given.endswith(".gguf"):
        return {"gguf": os.path.abspath(given)}
    if given.startswith("hf/"):
        return {"hf": given.removeprefix("hf/")}
    if placed := _AT_URL.fullmatch(given):
        name, url = placed.groups()
        key = next((key for known, key in PROVIDERS.values() if known == url.rstrip("/")), None)
        return _entry(name, url, key)
    provider, name = _split(given)
    if provider is None and "/" not in name:
        provider = listing_of(name).seller
    if provider not in PROVIDERS:
        return _entry(given)
    return _hosted(provider, name)


def logged_entry(logged: str, shown: str | None) -> Json:
    """For a name in a log, which anyone may have written and any gateway may serve. Only `shown` gives it a server."""
    prefix, name = _split(logged)
    if shown and shown in PROVIDERS and shown != "ollama":
        entry = _hosted(shown, name if prefix == shown else logged)
        if shown != "openai" or price_of(entry):  # to a gateway, openai stands for any compatible server
            return entry
    return priced_at(_entry(logged), price_of(_hosted(prefix, name)) if prefix else None)


def price_of(entry: Json) -> Price | None:
    if "price" in entry:
        return Price.model_validate(entry["price"])
    return listed_price(entry["name"], entry.get("url")) if "name" in entry else None


def priced_at(entry: Json, price: Price | None) -> Json:
    """The price is written only where the table would give another, since a written one never changes."""
    bare = without(entry, ["price"])
    return bare if price in (None, price_of(bare)) else bare | {"price": price and price.model_dump(exclude_none=True)}


def provider_shown(address: object, named: object = None) -> str | None:
    """Whose server answered a logged call: by its address, or else by the provider that a gateway says it called."""
    if isinstance(address, str) and address.strip():
        host = urlsplit(address if "//" in address else f"//{address}").hostname
        return _HOSTS.get(host, ELSEWHERE)
    if isinstance(named, str) and named:
        provider = _SPELLINGS.get(named, named)
        return provider if provider in PROVIDERS else ELSEWHERE
    return None


def is_local(given: str) -> bool:
    return given.startswith("hf/") or given.endswith(".gguf")


def names_server(given: str) -> bool:
    """Whether it says where the model runs, as well as which it is."""
    return bool(_AT_URL.fullmatch(given) or _split(given)[0] or is_local(given))


def is_same_model(one: str, other: str) -> bool:
    """Two dated versions are two models."""
    dates = {date[0] for name in (one, other) if (date := _DATE.search(name))}
    return family_of(one) == family_of(other) and len(dates) < 2


def label_of(given: str) -> str:
    """A name for the model in a policy, which allows no @ and 80 characters."""
    if placed := _AT_URL.fullmatch(given):
        given = placed[1]
    elif is_local(given):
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


def _hosted(provider: str, name: str) -> Json:
    url, key = PROVIDERS[provider]
    if provider == "ollama":
        return {"url": url, "name": name, "price": FREE}
    if provider == "openai":
        url = os.environ.get("OPENAI_BASE_URL") or url
    if provider == "anthropic":
        return _entry(name, os.environ.get("ANTHROPIC_BASE_URL") or url, key) | {"api": "messages"}
    return _entry(name, url, key)


def _entry(name: str, url: str | None = None, key: str | None = None) -> Json:
    return filled({"url": url, "name": name, "api_key_env": key})
