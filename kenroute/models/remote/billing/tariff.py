"""What a provider charges beyond its plain rates: service tiers, audio, searches and long-lived caches."""

from dataclasses import dataclass

from kenroute.models.prices import Listing, Price
from kenroute.records import Usage

TIERS = ("flex", "priority", "fast")


@dataclass
class Extras:
    """What a call's token counts do not show."""

    tier: str | None = None
    audio_read: int = 0  # tokens, of the input
    audio_written: int = 0
    searches: int = 0
    caches_for_an_hour: bool = False


def full_cost(listing: Listing, rates: Price, usage: Usage, extras: Extras) -> float:
    """In dollars. `rates` may be the policy's, which replace only the table's plain ones."""
    cost = rates.of(usage)
    if not cost or extras == Extras():
        return cost
    rates = rates.at(usage.input_tokens)
    dearer = extras.audio_read * max(listing.fee("input_audio_mtok") - rates.input_per_million, 0)
    dearer += extras.audio_written * max(listing.fee("output_audio_mtok") - rates.output_per_million, 0)
    if extras.caches_for_an_hour:
        cost = rates.for_an_hour().of(usage)
    cost += dearer / 1e6
    plain, special = listing.price(), listing.price(extras.tier)
    if plain and special and plain.of(usage):
        cost *= special.of(usage) / plain.of(usage)
    return cost + extras.searches * listing.fee("web_searches_kcount") / 1000
