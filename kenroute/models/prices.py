"""What a model's tokens cost: as a policy gives it, or from genai-prices, a table that ships with that package."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import Field

from kenroute.options import Options
from kenroute.records import Json, Usage

_TABLE_KEYS = {
    "input_per_million": "input_mtok",
    "output_per_million": "output_mtok",
    "cached_per_million": "cache_read_mtok",
    "cache_write_per_million": "cache_write_mtok",
}
_HOUR_CACHE = 2  # times the input's rate
# Anyone can serve these weights, so the name alone does not say who is paid. Ollama's form is name:tag.
_OPEN_WEIGHTS = re.compile(r"(?i:gpt-oss|gemma|\.gguf)|^(?!ft:).*:")


class Price(Options):
    input_per_million: float = Field(ge=0)
    output_per_million: float = Field(ge=0)
    cached_per_million: float | None = Field(default=None, ge=0)  # both default to the input's rate
    cache_write_per_million: float | None = Field(default=None, ge=0)
    cache_seconds: float | None = Field(default=None, gt=0)  # for which an unused prompt is kept; usually 300
    long_context: "LongContext | None" = None

    def at(self, input_tokens: int) -> "Price":
        """The rates for a prompt of this length."""
        if self.long_context and input_tokens > self.long_context.above_tokens:
            return self.long_context.at(input_tokens)
        return self

    def for_an_hour(self) -> "Price":
        """With the rate for writing to a cache that lasts so long."""
        longer = self.long_context and self.long_context.for_an_hour()
        rate = max(_HOUR_CACHE * self.input_per_million, self.cache_write_per_million or 0)
        return self.changed(cache_write_per_million=rate, long_context=longer)

    def of(self, usage: Usage) -> float:
        """Of one call, in dollars."""
        rates = self.at(usage.input_tokens)
        total = usage.input_tokens * rates.input_per_million + usage.output_tokens * rates.output_per_million
        if rates.cached_per_million is not None:
            total += usage.cached_tokens * (rates.cached_per_million - rates.input_per_million)
        if rates.cache_write_per_million is not None:
            total += usage.cache_write_tokens * (rates.cache_write_per_million - rates.input_per_million)
        return max(total, 0.0) / 1e6


class LongContext(Price):
    """The rates for every token of a call whose prompt is longer than `above_tokens`."""

    above_tokens: int = Field(gt=0)


class Listing(NamedTuple):
    """What the table has on a model. It is empty for one that is not listed."""

    seller: str | None = None  # such as openai, google or x-ai
    context: int | None = None  # in tokens
    entry: Any = None

    def price(self, service_tier: str | None = None) -> Price | None:
        """At this moment."""
        return _as_price(self._rates(service_tier))

    def prices(self) -> list[Price]:
        """Of every date and hour."""
        listed = self.entry.prices if self.entry else []
        dated = [one.prices for one in listed] if isinstance(listed, list) else [listed]
        return list(filter(None, map(_as_price, dated)))

    def fee(self, key: str) -> float:
        """The highest rate under one of the table's other keys, or 0."""
        return max((rate for _, rate in _steps(getattr(self._rates(), key, None))), default=0.0)

    def _rates(self, service_tier: str | None = None) -> Any:
        context = {"service_tier": service_tier} if service_tier else None
        return self.entry and self.entry.get_prices(datetime.now(UTC), context)


def listed_price(name: str, url: str | None = None) -> Price | None:
    return listing_of(name, url).price()


@lru_cache(maxsize=1024)
def listing_of(name: str, url: str | None = None) -> Listing:
    """Where the URL is no known provider's, the name decides."""
    from genai_prices.data_snapshot import get_snapshot  # slow to import, and not needed for local models

    table = get_snapshot()

    def is_provider(provider: str | None, address: str | None) -> bool:
        try:
            return bool(table.find_provider(None, provider, address))
        except LookupError:
            return False

    name = name.removeprefix("models/")
    prefix, _, rest = name.partition("/")
    is_maker = prefix in ("openai", "google")
    searches: list[tuple[str, str | None, str | None]]  # the model, its provider and its address
    if url and is_provider(None, url):
        searches = [(name, None, url)]
    elif rest and not is_maker and is_provider(prefix, None):  # a gateway's name for a model
        searches = [(rest, prefix, None), (name, "openrouter", None)]
    elif _OPEN_WEIGHTS.search(name) or (rest and not is_maker):
        searches = []
    else:
        searches = [(rest, prefix, None) if rest else (name, None, None)]
    for model, provider, address in searches:
        with suppress(LookupError):
            seller, entry = table.find_provider_model(model, None, provider, address)
            return Listing(seller.id, entry.context_window, entry)
    return Listing()


def _as_price(rates: Any) -> Price | None:
    return _price(tuple(_steps(getattr(rates, key, None)) for key in _TABLE_KEYS.values()))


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
        block: Json = {
            key: [rate for above, rate in rates if above <= start][-1]
            for key, rates in zip(_TABLE_KEYS, steps, strict=True)
            if rates
        }
        if longer:
            block["long_context"] = longer
        longer = block | {"above_tokens": start}
    return Price.model_validate(block)
