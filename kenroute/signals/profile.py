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
from kenroute.records import Json
from kenroute.signals.registry import KINDS
from kenroute.signals.signal import Key, Keys, Values, routes_of
from kenroute.signals.trees import Trees, sigmoid
from kenroute.storage import replacing

FORMAT = "kenroute-profile"
VERSION = 2  # a profile that needs nothing new is written as version 1, and so keeps its fingerprint
CLIP = 4.0  # standard deviations, so that one wild feature cannot decide a prediction
QUERY_TOKENS = Key("query_tokens")
_LINEAR_ARRAYS = ("squashed", "mean", "scale", "weight")


def squash(x: np.ndarray) -> np.ndarray:
    """Tames the long tail of a count, an entropy or a log-probability."""
    return np.sign(x) * np.log1p(np.abs(x))


@dataclass(frozen=True)
class LinearHead:
    """Logistic regression on the inputs' values, flattened and joined in order. With no inputs, a constant."""

    inputs: Keys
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

    inputs: Keys
    start: int
    stop: int
    trees: Trees

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.trees.predict(features[..., self.start : self.stop].astype(np.float32))


@dataclass(frozen=True)
class CostHead:
    """A route's cost on one query, the most expensive route's mean being 1.

    It is a line in the query's tokens or, with `length`, a line in the prompt's bytes plus the output at its price.
    """

    fixed: float
    slope: float
    per_output_token: float = 0.0
    length: LinearHead | None = None  # its score is the logarithm of the output tokens; `prompt_bytes` comes first

    @property
    def inputs(self) -> Keys:
        if self.length:
            return self.length.inputs
        return (QUERY_TOKENS,) if self.slope else ()

    def predict(self, features: np.ndarray) -> np.ndarray:
        line = self.fixed + self.slope * features[..., :1].sum(axis=-1, dtype=float)
        if not self.length:
            return line
        return np.maximum(line, 0.0) + self.per_output_token * np.exp(self.length.score(features))


Head = LinearHead | TreeHead | CostHead


@dataclass(frozen=True)
class Profile:
    """Implements the route loop's `Fitted`, without checking what it is used with."""

    heads: Mapping[Key, Head] = field(default_factory=dict)
    targets: Mapping[Key, str] = field(default_factory=dict)  # the route whose grade or cost each head predicts
    routes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # fingerprints, as are `signals`
    signals: Mapping[Key, Mapping[str, str]] = field(default_factory=dict)
    quantiles: Mapping[Key, np.ndarray] = field(default_factory=dict)  # of each head's out-of-fold values
    grader: str = ""
    reference: str | None = None  # the route that the others were compared with; it has no head
    traits: tuple[str, ...] = ()  # what most fitted queries brought with them, such as "history"
    questions: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of those it was fitted on
    # Cost lines that the file holds beside a better head. They count only towards the fingerprint.
    overruled: Mapping[str, list[float]] = field(default_factory=dict)

    @property
    def chances(self) -> dict[Key, Head]:
        """The heads that predict whether their own route is right."""
        return {key: head for key, head in self.heads.items() if key.name not in ("expected_cost", "rival_confidence")}

    def is_certain(self, key: Key) -> bool:
        """The reference agrees with itself."""
        return key.name in ("route_confidence", "rival_confidence") and routes_of(key)[-1] == self.reference

    def has(self, key: Key) -> bool:
        return key in self.heads or self.is_certain(key)

    def inputs(self, key: Key) -> Keys:
        if key in self.heads:
            return self.heads[key].inputs
        if self.is_certain(key):
            return ()
        if key in KINDS:
            raise PolicyError(f"only the default policy's profile gives `{key}`; start from `kenroute init`")
        raise PolicyError(
            f"the profile has no {key} (it has: {', '.join(map(str, self.chances)) or 'nothing'}). "
            "Record this policy and run `kenroute calibrate`, which says what cannot be fitted"
        )

    def predict(self, key: Key, values: Values) -> float:
        if key not in self.heads:
            return 1.0
        return float(self.heads[key].predict(self._features(key, values)))

    def prompt_cost(self, route: str, size: Any) -> Any:
        head = self.heads.get(Key("expected_cost", route))
        return np.maximum(head.fixed + head.slope * size, 0.0) if isinstance(head, CostHead) and head.length else 0.0

    def caveats(self, key: Key, values: Values) -> tuple[str, ...]:
        head = self.heads.get(key)
        if isinstance(head, LinearHead) and (odd := head.unfamiliar(self._features(key, values))):
            return (f"this query is unlike those that the profile was fitted on, by its {odd[0].name}",)
        return ()

    def _features(self, key: Key, values: Values) -> np.ndarray:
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

    def _parts(self) -> tuple[Json, dict[str, np.ndarray]]:
        arrays = {"questions": self.questions} | {f"{key}/quantiles": q for key, q in self.quantiles.items()}
        heads, lines = {}, dict(self.overruled)
        for key, head in self.heads.items():
            own: Json = {"route": self.targets[key], "inputs": list(map(str, head.inputs)), "kind": "linear"}
            if isinstance(head, CostHead):
                if not head.length:
                    lines[str(key.scope)] = [head.fixed, head.slope]
                    continue
                own |= {"kind": "cost", "rates": [head.fixed, head.slope, head.per_output_token]}
                head = head.length
            if isinstance(head, TreeHead):
                trees = vars(head.trees)
                own |= {"kind": "trees", "start": head.start, "stop": head.stop, "arrays": sorted(trees)}
                arrays |= {f"{key}/trees/{name}": array for name, array in trees.items()}
            else:
                own |= {"sizes": head.sizes, "limits": head.limits, "bias": head.bias}
                arrays |= {f"{key}/{name}": getattr(head, name) for name in _LINEAR_ARRAYS}
            heads[str(key)] = own
        described = {
            "version": 1 if len(self.chances) == len(heads) else VERSION,
            "grader": self.grader,
            "reference": self.reference,
            "traits": self.traits,
            "heads": heads,
            "costs": lines,
            "routes": dict(self.routes),
            "signals": {str(key): parts for key, parts in self.signals.items()},
        }
        return described, {name: np.asarray(array, order="C") for name, array in arrays.items()}

    @classmethod
    def _parse(cls, described: Json, arrays: Mapping[str, np.ndarray]) -> "Profile":
        heads, targets, overruled = {}, {}, {}
        for name, head in described["heads"].items():
            key = Key.parse(name)
            heads[key], targets[key] = _parse_head(name, head, arrays), head["route"]
        for route, (fixed, slope) in described["costs"].items():
            key = Key("expected_cost", route)
            if key in heads:
                overruled[route] = [fixed, slope]
            else:
                heads[key], targets[key] = CostHead(fixed, slope), route
        return cls(
            heads,
            targets,
            described["routes"],
            {Key.parse(name): parts for name, parts in described["signals"].items()},
            {key: arrays[f"{key}/quantiles"] for key in heads if f"{key}/quantiles" in arrays},
            described["grader"],
            described["reference"],
            tuple(described["traits"]),
            arrays["questions"],
            overruled,
        )


def _parse_head(name: str, head: Json, arrays: Mapping[str, np.ndarray]) -> Head:
    inputs = tuple(map(Key.parse, head["inputs"]))
    if head["kind"] == "trees":
        trees = Trees(**{part: arrays[f"{name}/trees/{part}"] for part in head["arrays"]})
        return TreeHead(inputs, head["start"], head["stop"], trees)
    own = [arrays[f"{name}/{part}"] for part in _LINEAR_ARRAYS]
    if any(len(array) != sum(head["sizes"]) or not np.isfinite(array).all() for array in own[1:]):
        raise ValueError(f"the arrays of {name} are wrong")
    linear = LinearHead(inputs, tuple(head["sizes"]), tuple(head["limits"]), head["bias"], *own)
    if head["kind"] == "linear":
        return linear
    fixed, slope, per_output_token = head["rates"]
    return CostHead(fixed, slope, per_output_token, linear)
