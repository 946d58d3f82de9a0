"""Conditions: signal names mapped to bounds, all of which must hold, with `any` for alternatives."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kenroute.options import Options
from kenroute.policies.yaml_text import KeyPath

_SYNONYMS = dict.fromkeys(("at_most", "atmost", "max", "maximum", "under", "less_than", "lt", "lte", "up_to"), "below")
_SYNONYMS |= dict.fromkeys(("above", "over", "min", "minimum", "more_than", "greater_than", "gt", "gte"), "at_least")
_MEANINGS = "at_least is >=, and below is <"


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Threshold = Annotated[float, BeforeValidator(_not_bool)]


class Bound(Options):
    at_least: Threshold | None = None
    below: Threshold | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict | Bound):
            raise ValueError("needs a bound such as {at_least: 0.5} or {below: 0.5}")
        # By spelling alone, at_most would be pointed to at_least, its opposite.
        if isinstance(value, dict) and (wrong := [key for key in value if key in _SYNONYMS]):
            raise ValueError(f"unknown key '{wrong[0]}'; did you mean '{_SYNONYMS[wrong[0]]}'? {_MEANINGS}")
        return value

    @model_validator(mode="after")
    def _can_hold(self) -> "Bound":
        if self.at_least is None and self.below is None:
            raise ValueError("needs at_least, below or both")
        if self.at_least is not None and self.below is not None and self.at_least >= self.below:
            raise ValueError(f"no value is at least {self.at_least:g} and below {self.below:g}; swap or widen them")
        return self

    def complaint(self, name: str, value: float) -> str | None:
        """Why the value fails, or None if it passes."""
        if self.at_least is not None and value < self.at_least:
            return f"{name} {value:.4g} is below {self.at_least:.4g}"
        if self.below is not None and value >= self.below:
            return f"{name} {value:.4g} is not below {self.below:.4g}"
        return None


class Condition(Options):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Bound] = Field(init=False)
    any: tuple["Condition", ...] | None = Field(default=None, min_length=1)

    @property
    def bounds(self) -> dict[str, Bound]:
        return self.__pydantic_extra__

    def terms(self, at: KeyPath = ()) -> Iterator[tuple[KeyPath, str, Bound]]:
        """Every (place, signal, bound), those under `any` too."""
        for name, bound in self.bounds.items():
            yield (*at, name), name, bound
        for number, alternative in enumerate(self.any or ()):
            yield from alternative.terms((*at, "any", number))

    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name, _ in self.terms()))

    def __bool__(self) -> bool:
        return bool(self.bounds or self.any)
