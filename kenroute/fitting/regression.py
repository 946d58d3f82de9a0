"""The two linear models behind a head. Both give leave-one-question-out predictions without refitting.

scikit-learn has neither per-block penalties nor leave-one-group-out in closed form, and those make fitting quick
enough to repeat inside every fold.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_svd

from kenroute.signals.trees import sigmoid

_EXACT = 1280  # past this many rows and columns, a probe keeps only the leading components
_COMPONENTS = 384
_RIDGES = np.array([1, 3, 10, 30, 100.0])  # times the block's width
_PRIOR_PENALTY, _PRIOR_STRENGTH = 25.0, 1.0  # each block's penalty is drawn towards this, as if by one feature
_MAX_LEVERAGE = 0.95
_LEAST_EXPLAINED = 0.002  # of the variance


class Groups:
    def __init__(self, groups: np.ndarray) -> None:
        _, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self.repeated = np.flatnonzero(sizes[member] > 1)
        self.weights = 1.0 / sizes[member]  # so that a repeated question is not taken for more evidence
        self._member = member[self.repeated]
        at = np.arange(len(self.repeated))
        self._sum = csr_array((np.ones(len(at)), (self._member, at)), shape=(len(sizes), len(at)))

    def within(self, left: np.ndarray, right: np.ndarray, amounts: np.ndarray, own: np.ndarray) -> np.ndarray:
        """For each row i, the sum over its group's rows j of (left[i] . right[j]) x amounts[j]. `own` is for j = i."""
        total, at = own * amounts, self.repeated
        if len(at):
            total[at] = np.einsum("ij,ij->i", left[at], (self._sum @ (right[at] * amounts[at, None]))[self._member])
        return total


class RidgeProbe:
    """Ridge regression on a wide block, such as a hidden state. One decomposition serves every target."""

    def __init__(self, z: np.ndarray, groups: Groups) -> None:
        self._groups, self._root = groups, np.sqrt(groups.weights)
        z = ((z - np.average(z, 0, groups.weights)) * self._root[:, None]).astype(np.float32)
        if min(z.shape) > _EXACT:
            u, s, _ = randomized_svd(z, _COMPONENTS, n_iter=2, random_state=0)
            power = s.astype(np.float64) ** 2
        else:
            tall = len(z) > z.shape[1]
            power, vectors = np.linalg.eigh(z.T @ z if tall else z @ z.T)
            kept = power > 1e-5 * max(power[-1], 1.0)
            power, vectors = power[kept].astype(np.float64), vectors[:, kept]
            u = z @ (vectors / np.sqrt(power).astype(np.float32)) if tall else vectors
        self._z, self._u, self._power = z, u, power
        self._ridges = _RIDGES * z.shape[1]
        self._shrink = (power / (power + self._ridges[:, None])).astype(np.float32)  # [ridges, components]
        self._own = (u**2) @ self._shrink.T
        self._leverage = [np.minimum(self._within(r, np.ones(len(z))), _MAX_LEVERAGE) for r in range(len(_RIDGES))]

    def fit(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and each row's score with its group left out, at the ridge that makes those scores best."""
        y = (target - np.average(target, weights=self._groups.weights)) * self._root
        along = self._u.T @ y.astype(np.float32)
        fitted = self._u @ (self._shrink * along).T
        left_out = [f - self._within(r, y - f) / (1 - self._leverage[r]) for r, f in enumerate(fitted.T)]
        errors = [((y - scores) ** 2).sum() for scores in left_out]
        best = int(np.argmin(errors))
        # With nothing to learn, a score only mirrors the row that was left out, and a head would read its grade there.
        if errors[best] >= (1 - _LEAST_EXPLAINED) * (y**2).sum():
            return np.zeros(self._z.shape[1]), np.zeros(len(y))
        weights = self._z.T @ (self._u @ (along / (self._power + self._ridges[best])).astype(np.float32))
        return weights.astype(np.float64), left_out[best] / self._root

    def _within(self, ridge: int, amounts: np.ndarray) -> np.ndarray:
        left = self._u * self._shrink[ridge] if len(self._groups.repeated) else self._u
        return self._groups.within(left, self._u, amounts, self._own[:, ridge])


@dataclass(frozen=True)
class Logistic:
    weights: np.ndarray  # the bias first
    left_out: np.ndarray  # logits, each with the row's group left out, to one Newton step
    losses: np.ndarray  # of those logits, weighted


def fit_logistic(x: np.ndarray, y: np.ndarray, blocks: np.ndarray, groups: Groups) -> Logistic:
    """`blocks` numbers the columns. Each block's L2 penalty is set by its evidence (MacKay's updates)."""
    x, weights = np.column_stack([np.ones(len(x)), x]), groups.weights
    member = np.unique(blocks, return_inverse=True)[1]
    penalty = np.r_[1e-2, np.full(len(member), _PRIOR_PENALTY)]
    beta = np.zeros(x.shape[1])
    for step in range(30):
        p = sigmoid(x @ beta)
        curvature = weights * p * (1 - p)
        rooted = x * np.sqrt(curvature)[:, None]
        inverse = np.linalg.inv(rooted.T @ rooted + np.diag(penalty))
        move = inverse @ (x.T @ (weights * (y - p)) - penalty * beta)
        beta += move / max(1.0, np.abs(x @ move).max() / 6)  # damped, since separable data overshoot
        if step > 5 and np.abs(move).max() < 1e-3:
            break
        if 0 < step <= 5 and len(member):
            used = np.bincount(member, (1 - penalty * np.diag(inverse))[1:])
            size = np.bincount(member, beta[1:] ** 2)
            penalty[1:] = ((used + _PRIOR_STRENGTH) / (size + _PRIOR_STRENGTH / _PRIOR_PENALTY))[member]
    spread = x @ inverse
    own = np.einsum("ij,ij->i", spread, x)
    leverage = np.minimum(groups.within(spread, x, curvature, own), _MAX_LEVERAGE)
    left_out = x @ beta - groups.within(spread, x, weights * (y - sigmoid(x @ beta)), own) / (1 - leverage)
    return Logistic(beta, left_out, weights * (np.logaddexp(0, left_out) - y * left_out) / weights.mean())
