"""What every signal declares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from kenroute.capabilities import Capability
from kenroute.options import Options
from kenroute.signals.evidence import Kind, Stage

Value = float | np.ndarray
PROBABILITY = (0.0, 1.0)
AT_MOST_ZERO = (-math.inf, 0.0)
AT_LEAST_ZERO = (0.0, math.inf)


class Key(NamedTuple):
    """One reading of a signal. `scope` is None for the query, else the route or retriever that it belongs to."""

    name: str
    scope: str | None = None

    def __str__(self) -> str:
        return self.name if self.scope is None else f"{self.name}@{self.scope}"

    @classmethod
    def parse(cls, text: str) -> "Key":
        name, _, scope = text.partition("@")
        return cls(name, scope or None)


Keys = tuple[Key, ...]
Values = Mapping[Key, Value]


def rival_key(route: str, rival: str) -> Key:
    """The chance that `rival` would be right, once `route`'s answer has been seen. No route's name holds an @."""
    return Key("rival_confidence", f"{route}@{rival}")


def routes_of(key: Key) -> list[str]:
    """The route of a per-route signal, and then its rival if it has one."""
    return str(key.scope).split("@")


@dataclass(frozen=True)
class Signal:
    """A number, or with `vector` a feature for calibration that no condition can name."""

    name: str
    needs: Kind
    compute: Callable[[Any, Any], Value]  # (evidence, options)
    direction: Literal[1, -1, 0]  # 1: higher means more likely right. 0: the sign must be learned
    bounds: tuple[float, float] = (-math.inf, math.inf)
    options: type[Options] = Options
    vector: bool = False
    method: int = 1  # raised when a release changes its values, which voids what was fitted on the earlier ones
    top_k_suffices: bool = False  # it reads only the part of its evidence that a server's top_logprobs give

    @property
    def stage(self) -> Stage:
        return self.needs.stage

    @property
    def needs_gate(self) -> Capability | None:
        return Capability.TOP_K if self.top_k_suffices else self.needs.needs_gate


@dataclass(frozen=True)
class Calibrated:
    """A signal that a fitted profile computes from other signals."""

    name: str
    stage: Stage
    per_route: bool = True
    bounds: tuple[float, float] = PROBABILITY
    needs_answerer: Capability | None = None
    direction: Literal[1] = 1
    options: type[Options] = Options
    vector: bool = False
