"""What each call reads from its model's prompt cache, and what it would read had the turns before gone elsewhere.

How much a provider keeps is measured, since it depends on its block size, its least length and the request's marks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kenroute.cascades.staying import Rates
from kenroute.evaluation.runs.run import RunRow
from kenroute.evaluation.sources.conversations import Links, depths_of
from kenroute.messages.conversation import is_kept_long, prompt_bytes
from kenroute.models.prices import Price
from kenroute.records import Usage


@dataclass(frozen=True)
class Chains:
    """By row."""

    parents: np.ndarray  # the row whose prompt it extends, or -1
    times: np.ndarray  # in seconds; NaN where the log gives none
    sizes: np.ndarray  # of the prompt, in bytes
    for_an_hour: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[RunRow], links: Links) -> "Chains":
        parents = [
            p if p >= 0 and rows[p].trail.frame == row.trail.frame else -1
            for row, p in zip(rows, links.parents, strict=True)
        ]
        queries = (row.parsed() for row in rows)
        sizes, hours = zip(*((max(prompt_bytes(query), 1), is_kept_long(query)) for query in queries), strict=True)
        return cls(np.array(parents), np.array([row.time for row in rows], float), np.array(sizes), np.array(hours))

    def take(self, mask: np.ndarray) -> "Chains":
        """A row whose parent is left out continues the one before that."""
        parents = self.parents[mask]
        while (is_gone := (parents >= 0) & ~mask[parents]).any():
            parents = np.where(is_gone, self.parents[parents], parents)
        parents = np.where(parents >= 0, np.cumsum(mask)[parents] - 1, -1)
        return Chains(parents, self.times[mask], self.sizes[mask], self.for_an_hour[mask])

    @cached_property
    def levels(self) -> list[np.ndarray]:
        """The rows that open a chain, then their children, and so on."""
        depths = np.array(depths_of(self.parents.tolist()))
        return np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1])


@dataclass(frozen=True)
class Cache:
    """One route's, by row. The first three are in tokens."""

    read: np.ndarray  # where the route has served the whole conversation
    left: np.ndarray  # by this call, for a later one to read
    shared: np.ndarray  # with other conversations, such as the system prompt
    per_token: np.ndarray  # what a token costs more where it is not read from the cache
    is_stored: np.ndarray  # as a router would judge from the reply
    lifetime: np.ndarray  # in seconds

    def take(self, mask: np.ndarray) -> "Cache":
        return Cache(*(column[mask] for column in vars(self).values()))

    def is_alive(self, chains: Chains, rows: Any, last: Any) -> Any:
        """`last` is the latest earlier row of each one's conversation that this route was asked, or -1."""
        return (last >= 0) & ~(chains.times[rows] - chains.times[last] > self.lifetime[last])

    def warm_share(self, chains: Chains, rows: Any, last: Any) -> Any:
        share = np.minimum(chains.sizes[last] / chains.sizes[rows], 1.0)
        return np.where(self.is_alive(chains, rows, last) & self.is_stored[last], share, 0.0)

    def surcharge(self, chains: Chains, rows: Any, last: Any) -> Any:
        """Over what the call costs where the route has served the whole conversation."""
        read = np.maximum(np.where(self.is_alive(chains, rows, last), self.left[last], 0), self.shared[rows])
        missed = np.where(last == chains.parents[rows], 0, np.maximum(self.read[rows] - read, 0))
        return missed * self.per_token[rows]


def cache_unit(route: str) -> str:
    """The unit of work under which a table holds what `measured_cache` adds."""
    return f"cache:{route}"


def found_cold(rows: Sequence[RunRow]) -> np.ndarray:
    """The rows on which the logged call read nothing from a cache, though its model does on others."""
    caching = {route for row in rows for route, logged in row.outcomes.items() if logged.get("cached_tokens")}
    reads = ([row.outcomes[route].get("cached_tokens") for route in caching & row.outcomes.keys()] for row in rows)
    return np.array([bool(own) and not any(own) for own in reads])


def measured_cache(
    usages: Sequence[Usage], is_logged: np.ndarray, price: Price, chains: Chains, was_cold: np.ndarray
) -> tuple[Cache, np.ndarray]:
    """Also gives what to add to each call's cost: bought answers came in quick succession, and real ones do not."""
    rates, parents, rows = Rates.of(price), chains.parents, np.arange(len(usages))
    tokens, read = (
        np.array([getattr(usage, name) for usage in usages], float) for name in ("input_tokens", "cached_tokens")
    )
    writes = any(usage.cache_write_tokens for usage in usages)
    longer = price.for_an_hour() if rates.needs_marks else price
    tiers = [(longer if long else price).at(u.input_tokens) for u, long in zip(usages, chains.for_an_hour, strict=True)]
    cold = np.array([Rates.of(tier).cold if writes else tier.input_per_million for tier in tiers])
    per_token = np.maximum(cold - np.array([Rates.of(tier).warm for tier in tiers]), 0) / 1e6
    measured, continues = read.copy(), parents >= 0

    # Where a log holds only some of a conversation's calls to this model, the others found less than they would have.
    is_alike = continues & (is_logged == is_logged[parents]) & (tokens[parents] > 0)
    if is_alike.any():
        usual = np.minimum(np.median(read[is_alike] / tokens[parents[is_alike]]) * tokens[parents], tokens)
        read = np.where(continues & ~is_alike, np.maximum(read, usual), read)
    left = np.zeros(len(rows))
    np.maximum.at(left, parents[continues], read[continues])
    shared = np.zeros(len(rows))
    for level in chains.levels:
        shared[level] = np.where(continues[level], shared[parents[level]], read[level])
    shared = np.where(was_cold, 0, np.minimum(shared, read))
    lifetime = np.where(chains.for_an_hour, rates.lifetime(True), rates.lifetime(False))
    gaps = np.where(continues, chains.times - chains.times[parents], np.nan)
    has_expired = np.where(np.isnan(gaps), was_cold, gaps > lifetime[parents])
    read = np.where(has_expired & ~(is_logged & is_logged[parents]), shared, read)
    is_stored = np.array([rates.stored(usage) for usage in usages])
    return Cache(read, left, shared, per_token, is_stored, lifetime), (measured - read) * per_token
