"""Diversity-steered sampling (arXiv 2510.21310), without I/O: it yields what it needs from models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kenroute.signals.encoders import TRUNC, Inquiry, Judgements, unmarked
from kenroute.signals.evidence import Samples
from kenroute.signals.studied.semantic import SamplingOptions, Steering, effective_size, estimate, settled

Tokens = tuple[int, ...]
Filling = tuple[int | None, ...]  # None is a position still masked
_JOIN = " || "


def tilted(p: np.ndarray, candidates: np.ndarray, penalties: np.ndarray, strength: float) -> np.ndarray:
    """The proposal. The candidates keep their total, so that the unscored tail neither gains nor vanishes."""
    q, head = p.copy(), p[candidates] * np.exp(-strength * penalties)
    q[candidates] = head * (p[candidates].sum() / head.sum())
    return q


class Meanings:
    """One query's NLI judgements, each asked for once, and its clusters."""

    def __init__(self, question: str) -> None:
        self._question = question
        self._rough, self._classes = Judgements("rough"), Judgements("class")
        self._heads: list[str] = []
        self._clusters: dict[str, int] = {}

    def similarity(self, texts: Sequence[str], others: Sequence[str]) -> Inquiry[np.ndarray]:
        """[texts, others]: the mean probability of entailment in the two directions."""
        # It only shapes the proposal, and the weights undo whatever proposal was used.
        judged = yield from self._rough.of([pair for a in texts for b in others for pair in ((a, b), (b, a))])
        return np.reshape([one[0] for one in judged], (len(texts), len(others), 2)).mean(axis=2)

    def cluster(self, answer: str) -> Inquiry[int]:
        """The first cluster whose first member entails this answer and is entailed by it, else a new one."""
        if answer not in self._clusters:
            text = f"{self._question} {answer}"
            forward = yield from self._classes.of([(head, text) for head in self._heads])
            likely = [number for number, one in enumerate(forward) if one.argmax() == 0]
            backward = yield from self._classes.of([(text, self._heads[number]) for number in likely])
            matches = [number for number, one in zip(likely, backward, strict=True) if one.argmax() == 0]
            if matches:
                self._clusters[answer] = matches[0]
            else:
                self._clusters[answer] = len(self._heads)
                self._heads.append(text)
        return self._clusters[answer]


@dataclass
class Trajectory:
    """One sample's choices: it steers each away from the earlier samples, and keeps the weight that undoes that."""

    options: SamplingOptions
    meanings: Meanings
    earlier: Sequence[str]
    strength: float
    rate: float
    random: np.random.Generator
    opening: str = ""  # the first answer of a pair
    log_weight: float = 0.0
    control: float = 0.0

    def choose(self, logits: np.ndarray, text_with: Callable[[int], str]) -> Inquiry[int]:
        """`text_with` gives the text as it would be with a token here."""
        steering, z = self.options.steering, (logits.astype(np.float64) - logits.max()) / self.options.temperature
        p = np.exp(z)
        p /= p.sum()
        token = _pick(p, self.random)
        if self.earlier and self.strength:
            likely = np.flatnonzero(p > steering.min_probability)
            candidates = likely[np.argsort(-p[likely], kind="stable")[: steering.candidates]]
            # Steering only moves weight among the candidates, so any other token stands, and costs no NLI pair.
            if len(candidates) > 1 and token in candidates:
                penalties = yield from self._penalties([text_with(one) for one in candidates.tolist()])
                q = tilted(p, candidates, penalties, self.strength)
                token = int(candidates[_pick(q[candidates], self.random)])
                self.log_weight += float(np.log(p[token] / q[token]))
        self.control += float((p * np.where(p > 0, z, 0)).sum() - z[token])  # surprisal minus entropy
        return token

    def adapt(self, text: str) -> Inquiry[None]:
        """Steer harder while the text so far is like an earlier sample."""
        if self.earlier and self.rate:
            (penalty,) = yield from self._penalties([text])
            steering = self.options.steering
            self.strength = _moved(self.strength, self.rate * (penalty - steering.target_similarity), steering)

    def _penalties(self, texts: Sequence[str]) -> Inquiry[np.ndarray]:
        similarity = yield from self.meanings.similarity([self.opening + text for text in texts], self.earlier)
        return getattr(np, self.options.steering.penalty)(similarity, axis=1)


def _pick(weights: np.ndarray, random: np.random.Generator) -> int:
    ladder = weights.cumsum()
    return int(np.searchsorted(ladder, random.random() * ladder[-1], side="right"))


def _moved(strength: float, step: float, steering: Steering) -> float:
    return float(np.clip(strength + step, 0, steering.max_strength))


def draw_autoregressive(
    trajectory: Trajectory,
    logits_after: Callable[[Tokens], Inquiry[np.ndarray]],
    read: Callable[[Tokens], tuple[str, bool]],
) -> Inquiry[str]:
    """`read` gives the tokens' text, and whether the answer ends there."""
    tokens: Tokens = ()

    def text_with(token: int) -> str:
        text, ended = read((*tokens, token))
        text = unmarked(text).strip()
        return text if ended else text + TRUNC

    while True:
        token = yield from trajectory.choose((yield from logits_after(tokens)), text_with)
        text = text_with(token)
        if not text.endswith(TRUNC):
            return text
        tokens += (token,)
        yield from trajectory.adapt(text)


def draw_masked(
    trajectory: Trajectory,
    logits_of: Callable[[Filling, Sequence[int]], Inquiry[np.ndarray]],
    read: Callable[[Filling], str],
    length: int,
    per_step: int = 1,
) -> Inquiry[str]:
    """`logits_of` gives [positions, vocabulary]. The order is drawn beforehand, so that it cancels in the weight."""
    state: Filling = (None,) * length
    order = trajectory.random.permutation(length).tolist()

    def text_with(position: int) -> Callable[[int], str]:
        return lambda token: read((*state[:position], token, *state[position + 1 :]))

    for start in range(0, length, per_step):
        positions, chosen = order[start : start + per_step], {}
        for position, logits in zip(positions, (yield from logits_of(state, positions)), strict=True):
            chosen[position] = yield from trajectory.choose(logits, text_with(position))
        state = tuple(chosen.get(position, token) for position, token in enumerate(state))
        if None in state:
            yield from trajectory.adapt(read(state))
    return read(state)


Draw = Callable[[Trajectory, str | None], Inquiry[str]]  # (the trajectory, the first answer of a pair) -> an answer
DrawAll = Callable[[Sequence[Trajectory]], Inquiry[list[str]]]  # unsteered, so that none needs another's text


def rates(steering: Steering, can_steer: bool = True) -> tuple[float, float]:
    """The starting strength and the rate per token, with the defaults filled in."""
    strength, rate = steering.strength, steering.token_rate
    if strength is None:
        strength = 1.0 if can_steer else 0.0
    if rate is None:
        rate = 0.5 if strength else 0.0
    return min(strength, steering.max_strength), rate


def is_plain(steering: Steering, can_steer: bool = True) -> bool:
    return not (any(rates(steering, can_steer)) or steering.answer_rate)


def sample(
    draw: Draw,
    question: str,
    options: SamplingOptions,
    seed: int,
    *,
    turns: int = 1,
    can_steer: bool = True,
    draw_all: DrawAll | None = None,
) -> Inquiry[Samples]:
    """Draw answers, or with two `turns` pairs of them. `draw_all` changes how long that takes, and not the result."""
    steering, meanings, random = options.steering, Meanings(question), np.random.default_rng(seed)
    strength, rate = rates(steering, can_steer)
    texts: list[tuple[str, ...]] = []
    log_weights, controls, clusters, estimates = [], [], [], []
    plain, drawn = [], []
    if is_plain(steering, can_steer):
        plain = [Trajectory(options, meanings, (), 0, 0, own) for own in random.spawn(options.samples)]
        drawn = (yield from draw_all(plain)) if draw_all else []
    while True:
        earlier = list(dict.fromkeys(map(_JOIN.join, texts)))
        trajectory = plain[len(texts)] if plain else Trajectory(options, meanings, earlier, strength, rate, random)
        answers = [drawn[len(texts)] if drawn else (yield from draw(trajectory, None))]
        if turns == 2:
            trajectory.opening = answers[0] + _JOIN
            answers.append((yield from draw(trajectory, answers[0])))
        labels = []
        for answer in answers:
            labels.append((yield from meanings.cluster(answer)))
        texts.append(tuple(answers))
        log_weights.append(trajectory.log_weight)
        controls.append(trajectory.control)
        clusters.append(labels)
        samples = Samples(np.array(log_weights), np.array(controls), np.array(clusters), tuple(texts))
        estimates.append(estimate(samples))
        if len(texts) == options.samples or (options.early_stop and settled(estimates, effective_size(samples))):
            return samples
        if len(estimates) > 1:
            strength = _moved(strength, steering.answer_rate * (np.var(estimates) - steering.target_variance), steering)
