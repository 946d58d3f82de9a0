"""What a provider charges beyond its plain rates: service tiers, audio, searches and long-lived caches."""

from dataclasses import dataclass
from typing import NamedTuple

from kenroute.models.prices import Price, listed_fees, listed_price
from kenroute.records import Usage

_TIERS = ("flex", "priority", "fast")
_HOUR_CACHE = 2  # times the input's rate, for what is kept an hour


class Extras(NamedTuple):
    """What a call's token counts do not show."""

    tier: object = None
    audio_read: int = 0  # tokens, of the input
    audio_written: int = 0
    searches: int = 0
    caches_for_an_hour: bool = False


@dataclass(frozen=True)
class Tariff:
    name: str
    url: str | None
    written: Price | None  # the policy's, which replaces the table's plain rates

    @property
    def rates(self) -> Price | None:
        return self.written or listed_price(self.name, self.url)

    def cost(self, usage: Usage, extras: Extras) -> float | None:
        """In dollars. None where the model has no price."""
        if (rates := self.rates) is None:
            return None
        cost, rates = rates.of(usage), rates.at(usage.input_tokens)
        if not cost:
            return 0.0
        fees = listed_fees(self.name, self.url)
        dearer = extras.audio_read * max(fees.audio_input_per_million - rates.input_per_million, 0)
        dearer += extras.audio_written * max(fees.audio_output_per_million - rates.output_per_million, 0)
        if extras.caches_for_an_hour:
            usual = rates.cache_write_per_million or rates.input_per_million
            dearer += usage.cache_write_tokens * max(_HOUR_CACHE * rates.input_per_million - usual, 0)
        return (cost + dearer / 1e6) * self._tier_factor(usage, extras.tier) + extras.searches * fees.search

    def _tier_factor(self, usage: Usage, tier: object) -> float:
        if tier not in _TIERS:
            return 1.0
        plain, special = listed_price(self.name, self.url), listed_price(self.name, self.url, str(tier))
        return special.of(usage) / plain.of(usage) if plain and special and plain.of(usage) else 1.0
