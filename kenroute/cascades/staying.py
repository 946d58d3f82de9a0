"""What a provider's prompt cache is worth to a conversation. Serving and sweeps decide by this same arithmetic.

The functions take numbers or arrays.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kenroute.models.prices import Price
from kenroute.models.remote.tokens import BYTES_PER_TOKEN
from kenroute.records import Usage

_LEAST_CACHED = 1024  # tokens; providers keep no shorter prompt
_HOUR = 3600.0


class Rates(NamedTuple):
    """Dollars a million tokens."""

    cold: float  # of input that is not in the cache, and is then written to it
    warm: float
    output: float
    needs_marks: bool  # it charges for writes, and so makes none unasked
    seconds: float

    @classmethod
    def of(cls, price: Price) -> "Rates":
        cold = max(price.input_per_million, price.cache_write_per_million or 0)
        warm = cold if price.cached_per_million is None else price.cached_per_million
        return cls(cold, warm, price.output_per_million, cold > price.input_per_million, price.cache_seconds or 300.0)

    def stored(self, usage: Usage) -> bool:
        """Whether the provider now holds this call's prompt."""
        if usage.cached_tokens or usage.cache_write_tokens:
            return self.warm < self.cold
        return self.warm < self.cold and not self.needs_marks and usage.input_tokens >= _LEAST_CACHED

    def lifetime(self, is_marked_for_an_hour: bool) -> float:
        return max(self.seconds, _HOUR * is_marked_for_an_hour)

    def saved(self, warm_share: Any) -> Any:
        """As a share of what the prompt would cost cold."""
        return warm_share * (1 - self.warm / self.cold) if self.cold else 0 * warm_share

    def cost(self, size: Any, warm_share: Any, output_tokens: Any) -> Any:
        return size / BYTES_PER_TOKEN * self.cold * (1 - self.saved(warm_share)) + output_tokens * self.output


def is_false_thrift(cheap: tuple[Rates, Any], held: tuple[Rates, Any], size: Any, output: Any) -> Any:
    """Whether the cheaper model would now cost more than the conversation's holder. Each has its warm share."""
    cold = [rates.cost(size, 0.0, output) for rates, _ in (cheap, held)]
    now = [rates.cost(size, share, output) for rates, share in (cheap, held)]
    return (cold[0] < cold[1]) & (now[0] > now[1])


@dataclass(frozen=True)
class Stay:
    """What the earlier turns mean for this one."""

    size: int  # of its prompt, in bytes
    warm: Mapping[str, float]  # by route: the share of the prompt that is in its cache
    holder: str | None  # the route that served the last turn
    output_tokens: int  # of that turn, which is the best guess at this one's
