"""What a head is fitted on: signals and grades as columns, one entry per row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from kenroute.policies.schema import Policy
from kenroute.signals.signal import Key

FOLDS = 5
Costs = Mapping[str, np.ndarray]  # by unit of work; 0 on the rows that did not do it


@dataclass(frozen=True)
class Grades:
    graded: np.ndarray  # it answered, and the answer has a grade
    correct: np.ndarray


@dataclass(frozen=True)
class SignalColumns:
    present: np.ndarray
    values: np.ndarray  # [rows, size], flattened; 0 where absent
    shape: tuple[int, ...]
    work: Costs


@dataclass(frozen=True)
class Readings:
    policy: Policy
    groups: np.ndarray  # a hash of each row's conversation; rows that share one never straddle a split
    routes: Mapping[str, Grades]
    signals: Mapping[Key, SignalColumns]

    def __len__(self) -> int:
        return len(self.groups)

    def folds(self, count: int = FOLDS) -> np.ndarray:
        """Each row's fold. The groups are dealt out in the order of their hashes, so the file's order plays no part."""
        return np.unique(self.groups, return_inverse=True)[1] % count

    def features(self, keys: Iterable[Key]) -> np.ndarray:
        return np.concatenate([np.zeros((len(self), 0), np.float32), *(self.signals[key].values for key in keys)], 1)
