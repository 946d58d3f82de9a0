"""What a model's tokens cost: as a policy gives it, or from genai-prices, a table that ships with that package."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import Field

from kenroute.options import Options
from kenroute.records import Usage

_TABLE_KEYS = {
    "input_per_million": "input_mtok",
    "output_per_million": "output_mtok",
    "cached_per_million": "cache_read_mtok",
    "cache_write_per_million": "cache_write_mtok",
}
# Anyone can serve these weights, so the name alone does not say who is paid.
_OPEN_WEIGHTS = ("gpt-oss", "gemma", ".gguf")


class Price(Options):
    input_per_million: float = Field(ge=0)
    output_per_million: float = Field(ge=0)
    cached_per_million: float | None = Field(default=None, ge=0)  # both default to the input's rate
    cache_write_per_million: float | None = Field(default=None, ge=0)
    long_context: "LongContext | None" = None

    def at(self, input_tokens: int) -> "Price":
        """The rates for a prompt of this length."""
        if self.long_context and input_tokens > self.long_context.above_tokens:
            return self.long_context.at(input_tokens)
        return self

    def of(self, usage: Usage) -> float:
        """Of one call, in dollars."""
        if (rates := self.at(usage.input_tokens)) is not self:
            return rates.of(usage)
        total = usage.input_tokens * self.input_per_million + usage.output_tokens * self.output_per_million
        if self.cached_per_million is not None:
            total += usage.cached_tokens * (self.cached_per_million - self.input_per_million)
        if self.cache_write_per_million is not None:
            total += usage.cache_write_tokens * (self.cache_write_per_million - self.input_per_million)
        return max(total, 0.0) / 1e6


class LongContext(Price):
    """The rates for every token of a call whose prompt is longer than `above_tokens`."""

    above_tokens: int = Field(gt=0)


class Fees(NamedTuple):
    """In dollars; 0 where the table has none."""

    audio_input_per_million: float = 0.0
    audio_output_per_million: float = 0.0
    search: float = 0.0


def listed_price(name: str, url: str | None = None, service_tier: str | None = None) -> Price | None:
    """The table's price at this moment, or None. Where the URL is no known provider's, the name decides."""
    if (found := _listing(name, url)) is None:
        return None
    context = {"service_tier": service_tier} if service_tier else None
    rates = found[1].get_prices(datetime.now(UTC), context)
    return _price(tuple(_steps(getattr(rates, key)) for key in _TABLE_KEYS.values()))


def listed_fees(name: str, url: str | None = None) -> Fees:
    if (found := _listing(name, url)) is None:
        return Fees()
    rates = found[1].get_prices(datetime.now(UTC), None)
    listed = (rates.input_audio_mtok, rates.output_audio_mtok, rates.web_searches_kcount)
    heard, spoken, searches = (max((rate for _, rate in _steps(one)), default=0.0) for one in listed)
    return Fees(heard, spoken, searches / 1000)


def provider_of(name: str, url: str | None = None) -> str | None:
    """The table's id of whoever sells this model, such as openai, google or x-ai."""
    found = _listing(name, url)
    return found[0].id if found else None


def listed_context(name: str, url: str | None = None) -> int | None:
    """In tokens."""
    found = _listing(name, url)
    return found[1].context_window if found else None


@lru_cache(maxsize=1024)
def _listing(name: str, url: str | None) -> tuple[Any, Any] | None:
    from genai_prices.data_snapshot import get_snapshot  # slow to import, and not needed where the policy gives prices

    table = get_snapshot()

    def find(model: str, provider: str | None = None, address: str | None = None) -> tuple[Any, Any] | None:
        try:
            return table.find_provider_model(model, None, provider, address)
        except LookupError:
            return None

    def is_provider(provider: str | None, address: str | None) -> bool:
        try:
            return bool(table.find_provider(None, provider, address))
        except LookupError:
            return False

    name = name.removeprefix("models/")
    if url and is_provider(None, url):
        return find(name, address=url)
    prefix, _, rest = name.partition("/")
    if rest and prefix not in ("openai", "google") and is_provider(prefix, None):  # a gateway's name for a model
        return find(rest, prefix) or find(name, "openrouter")
    if any(word in name.lower() for word in _OPEN_WEIGHTS) or (":" in name and not name.startswith("ft:")):
        return None  # name:tag is Ollama's form
    if rest:
        return find(rest, prefix) if prefix in ("openai", "google") else None
    return find(name)


def _steps(rate: Any) -> tuple[tuple[int, float], ...]:
    """(prompt tokens above which it holds, dollars a million), from 0 up. Empty where the table has no rate."""
    if rate is None:
        return ()
    if not hasattr(rate, "tiers"):
        return ((0, float(rate)),)
    return ((0, float(rate.base)), *((tier.start, float(tier.price)) for tier in rate.tiers))


@lru_cache(maxsize=1024)
def _price(steps: tuple[tuple[tuple[int, float], ...], ...]) -> Price | None:
    if not (steps[0] and steps[1]):
        return None
    longer = None
    for start in sorted({start for rates in steps for start, _ in rates}, reverse=True):
        block: dict[str, Any] = {
            key: [rate for above, rate in rates if above <= start][-1]
            for key, rates in zip(_TABLE_KEYS, steps, strict=True)
            if rates
        }
        if longer:
            block["long_context"] = longer
        longer = block | {"above_tokens": start}
    return Price.model_validate(block)
