"""A fitted profile: the heads that turn measured signals into probabilities. One safetensors file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from kenroute.errors import PolicyError
from kenroute.signals.signal import Key, Value, routes_of
from kenroute.signals.trees import Trees
from kenroute.storage import replacing

FORMAT = "kenroute-profile"
VERSION = 2  # a profile that needs nothing new is written as version 1, and so keeps its fingerprint
CLIP = 4.0  # standard deviations, so that one wild feature cannot decide a prediction
QUERY_TOKENS = Key("query_tokens")
_LINEAR_ARRAYS = ("squashed", "mean", "scale", "weight")


def squash(x: np.ndarray) -> np.ndarray:
    """Tames the long tail of a count, an entropy or a log-probability."""
    return np.sign(x) * np.log1p(np.abs(x))


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(x / 2))


@dataclass(frozen=True)
class LinearHead:
    """Logistic regression on the inputs' values, flattened and joined in order. With no inputs, a constant."""

    inputs: tuple[Key, ...]
    sizes: tuple[int, ...]
    limits: tuple[float | None, ...]  # by input: the mean square z-score past which a query is unlike the fitted ones
    bias: float
    squashed: np.ndarray  # the positions that go through `squash`
    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        """[..., features] -> [...]"""
        return sigmoid(self.score(features))

    def score(self, features: np.ndarray) -> np.ndarray:
        return self.bias + np.minimum(np.maximum(self._z(features), -CLIP), CLIP) @ self.weight

    def unfamiliar(self, features: np.ndarray) -> list[Key]:
        parts = np.split(self._z(features) ** 2, np.cumsum(self.sizes)[:-1]) if self.inputs else []
        return [k for k, z, limit in zip(self.inputs, parts, self.limits, strict=True) if limit and z.mean() > limit]

    def _z(self, features: np.ndarray) -> np.ndarray:
        x = features.astype(np.float64)
        x[..., self.squashed] = squash(x[..., self.squashed])
        return (x - self.mean) / self.scale


@dataclass(frozen=True)
class TreeHead:
    """Boosted trees on one slice of a vector feature: `kl_map` at one of its temperatures."""

    inputs: tuple[Key, ...]
    start: int
    stop: int
    trees: Trees

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.trees.predict(features[..., self.start : self.stop].astype(np.float32))

    def unfamiliar(self, features: np.ndarray) -> list[Key]:
        return []


@dataclass(frozen=True)
class CostHead:
    """A route's cost on one query: a line in the prompt's bytes, and the predicted output at its price."""

    length: LinearHead  # its score is the logarithm of the output tokens; its first input is `prompt_bytes`
    fixed: float
    per_byte: float
    per_output_token: float

    @property
    def inputs(self) -> tuple[Key, ...]:
        return self.length.inputs

    def predict(self, features: np.ndarray) -> np.ndarray:
        output = self.per_output_token * np.exp(self.length.score(features))
        return np.maximum(self.fixed + self.per_byte * features[..., 0], 0.0) + output

    def unfamiliar(self, features: np.ndarray) -> list[Key]:
        return []


Head = LinearHead | TreeHead | CostHead


@dataclass(frozen=True)
class Profile:
    """Implements the route loop's `Fitted`, without checking what it is used with."""

    heads: Mapping[Key, Head] = field(default_factory=dict)
    targets: Mapping[Key, str] = field(default_factory=dict)  # the route whose grade or cost each head predicts
    # By route: fixed, and per query token. The most expensive route's mean cost is 1. A CostHead overrules it.
    costs: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    routes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # fingerprints, as are `signals`
    signals: Mapping[Key, Mapping[str, str]] = field(default_factory=dict)
    quantiles: Mapping[Key, np.ndarray] = field(default_factory=dict)  # of each head's out-of-fold values
    grader: str = ""
    reference: str | None = None  # the route that the others were compared with; it has no head
    traits: tuple[str, ...] = ()  # what most fitted queries brought with them, such as "history"
    questions: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of those it was fitted on

    @property
    def chances(self) -> dict[Key, Head]:
        """The heads that predict whether their own route is right."""
        return {key: head for key, head in self.heads.items() if key.name not in ("expected_cost", "rival_confidence")}

    def has(self, key: Key) -> bool:
        if key.name == "expected_cost":
            return key.scope in self.costs
        return key in self.heads or self.is_certain(key)

    def is_certain(self, key: Key) -> bool:
        """The reference agrees with itself."""
        return key.name in ("route_confidence", "rival_confidence") and routes_of(key)[-1] == self.reference

    def inputs(self, key: Key) -> tuple[Key, ...]:
        if key.name == "factual" and not self.has(key):
            raise PolicyError("only the default policy's profile gives `factual`; start from `kenroute init`")
        if not self.has(key):
            raise PolicyError(
                f"the profile has no {key} (it has: {', '.join(map(str, self.chances)) or 'nothing'}). "
                "Record this policy and run `kenroute calibrate`, which says what cannot be fitted"
            )
        if key in self.heads:
            return self.heads[key].inputs
        return (QUERY_TOKENS,) if key.name == "expected_cost" and self.costs[str(key.scope)][1] else ()

    def predict(self, key: Key, values: Mapping[Key, Value]) -> float:
        if key in self.heads:
            return float(self.heads[key].predict(self._features(key, values)))
        if key.name == "expected_cost":
            return self.expected_cost(str(key.scope), float(values.get(QUERY_TOKENS, 0.0)))
        return 1.0

    def caveats(self, key: Key, values: Mapping[Key, Value]) -> tuple[str, ...]:
        odd = self.heads[key].unfamiliar(self._features(key, values)) if key in self.heads else []
        return tuple(f"this query is unlike those that the profile was fitted on, by its {one.name}" for one in odd[:1])

    def expected_cost(self, route: str, query_tokens: float) -> float:
        fixed, per_token = self.costs[route]
        return fixed + per_token * query_tokens

    def _features(self, key: Key, values: Mapping[Key, Value]) -> np.ndarray:
        given = [values[one] for one in self.heads[key].inputs]
        return np.concatenate([(), *(v.ravel() if isinstance(v, np.ndarray) else (v,) for v in given)])

    @cached_property
    def fingerprint(self) -> str:
        described, arrays = self._parts()
        content = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
        for name in sorted(arrays):
            content.update(name.encode() + arrays[name].tobytes())
        return content.hexdigest()[:16]

    def save(self, path: Path) -> None:
        described, arrays = self._parts()
        with replacing(path) as file:
            file.write(save(arrays, metadata={FORMAT: json.dumps(described)}))

    @classmethod
    def load(cls, path: Path) -> "Profile":
        if not path.is_file():
            raise PolicyError(f"there is no profile at {path}; make one with `kenroute calibrate RUN --out {path}`")
        try:
            with safe_open(path, framework="numpy") as file:
                described = json.loads(file.metadata()[FORMAT])
                if (version := described["version"]) in (1, VERSION):
                    return cls._parse(described, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise PolicyError(f"{path} is damaged or not a profile ({error}); run `kenroute calibrate` again") from None
        raise PolicyError(
            f"the profile {path} has format version {version}, and this kenroute reads up to {VERSION}; upgrade it"
        )

    def _parts(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = {"questions": self.questions} | {f"{key}/quantiles": q for key, q in self.quantiles.items()}
        heads = {}
        for key, head in self.heads.items():
            own: dict[str, Any]
            if not isinstance(head, TreeHead):
                linear = head.length if isinstance(head, CostHead) else head
                own = {"kind": "linear", "sizes": linear.sizes, "limits": linear.limits, "bias": linear.bias}
                if isinstance(head, CostHead):
                    own |= {"kind": "cost", "rates": [head.fixed, head.per_byte, head.per_output_token]}
                arrays |= {f"{key}/{name}": getattr(linear, name) for name in _LINEAR_ARRAYS}
            else:
                trees = head.trees.to_arrays()
                own = {"kind": "trees", "start": head.start, "stop": head.stop, "arrays": sorted(trees)}
                arrays |= {f"{key}/trees/{name}": array for name, array in trees.items()}
            heads[str(key)] = {"route": self.targets[key], "inputs": [str(one) for one in head.inputs], **own}
        described = {
            "version": 1 if len(self.chances) == len(self.heads) else VERSION,
            "grader": self.grader,
            "reference": self.reference,
            "traits": self.traits,
            "heads": heads,
            "costs": dict(self.costs),
            "routes": dict(self.routes),
            "signals": {str(key): parts for key, parts in self.signals.items()},
        }
        return described, {name: np.asarray(array, order="C") for name, array in arrays.items()}

    @classmethod
    def _parse(cls, described: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Profile":
        heads: dict[Key, Head] = {}
        for name, head in described["heads"].items():
            inputs = tuple(map(Key.parse, head["inputs"]))
            if head["kind"] in ("linear", "cost"):
                own = [arrays[f"{name}/{part}"] for part in _LINEAR_ARRAYS]
                if any(len(array) != sum(head["sizes"]) or not np.isfinite(array).all() for array in own[1:]):
                    raise ValueError(f"the arrays of {name} are wrong")
                linear = LinearHead(inputs, tuple(head["sizes"]), tuple(head["limits"]), head["bias"], *own)
                heads[Key.parse(name)] = CostHead(linear, *head["rates"]) if head["kind"] == "cost" else linear
            else:
                trees = {part: arrays[f"{name}/trees/{part}"] for part in head["arrays"]}
                heads[Key.parse(name)] = TreeHead(inputs, head["start"], head["stop"], Trees.from_arrays(trees))
        return cls(
            heads,
            {Key.parse(name): head["route"] for name, head in described["heads"].items()},
            {route: (fixed, per_token) for route, (fixed, per_token) in described["costs"].items()},
            described["routes"],
            {Key.parse(name): parts for name, parts in described["signals"].items()},
            {key: arrays[f"{key}/quantiles"] for key in heads if f"{key}/quantiles" in arrays},
            described["grader"],
            described["reference"],
            tuple(described["traits"]),
            arrays["questions"],
        )
