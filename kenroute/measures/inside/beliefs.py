"""Belief-Trajectory Energy's readings: layers' states through the output head, a few tokens at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kenroute.calls import Call
from kenroute.errors import KenrouteError, TooLong
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.divergences import js_steps
from kenroute.measures.inside.second_pass import (
    SecondPass,
    answering_engine,
    joined,
    question_ids,
    run_each,
    start_token,
)
from kenroute.measures.workbench import Workbench
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.reading import Hook, Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.records import Usage
from kenroute.signals.evidence import AnswerBeliefProfile, AnswerBeliefs, Beliefs, QueryBeliefProfile, QueryBeliefs
from kenroute.signals.studied.bte import BteProfileOptions, window

_LOGITS_AT_ONCE = 2**22


class Energies:
    """Reads up to `max_tokens` evenly spaced positions from `start` to `stop`."""

    def __init__(self, engine: Engine, start: int, stop: int, transitions: range, max_tokens: int) -> None:
        self._lens = lens = engine.lens
        self._positions = np.linspace(start, stop - 1, min(max_tokens, stop - start)).round().astype(int)
        layers = (*transitions, transitions.stop)
        self._last_is_normed = transitions.stop == lens.depth
        self._at_once = max(1, _LOGITS_AT_ONCE // (len(layers) * lens.vocabulary))
        self.hook = Hook(Span(start, stop, layers), self._reduce)
        self.tflop = 2 * lens.hidden * lens.vocabulary * len(layers) * len(self._positions) / 1e12

    def _reduce(self, states: np.ndarray, first: int) -> np.ndarray:
        rows = self._positions[(self._positions >= first) & (self._positions < first + len(states))] - first
        found = [np.empty((0, states.shape[1] - 1), np.float32)]
        for at in range(0, len(rows), self._at_once):
            part = states[rows[at : at + self._at_once]]
            normed = self._lens.normed(part) if self._last_is_normed else self._lens.norm(part)
            found.append(js_steps(self._lens.logits(normed)))
        return np.concatenate(found)


def _transitions(engine: Engine, options: BteProfileOptions) -> range:
    return window(engine.lens.depth, options.window) if hasattr(options, "window") else range(engine.lens.depth)


def _of_answer(name: str, kind: type[Beliefs], bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    engine, options = answering_engine(bench, route), bench.policy.options(name)

    def job(case: Case) -> Job[Measured]:
        again = SecondPass(bench, route, case)
        tokens = again.tokens[:-1] if again.tokens[-1] in engine.ends else again.tokens
        stop = len(again.ids) + len(tokens)
        # An empty answer has only the position that ended it.
        energies = Energies(engine, stop - (len(tokens) or 1), stop, _transitions(engine, options), options.max_tokens)
        return again.job(name, tokens, [energies.hook], lambda found: kind(joined(found[0])), energies.tflop)

    return run_each(engine, cases, job)


def _of_query(name: str, kind: type[Beliefs], bench: Workbench, _: None, cases: Sequence[Case]) -> list[Measured]:
    engine, options = bench.local().engine, bench.policy.options(name)

    def job(case: Case) -> Job[Measured]:
        ids = question_ids(engine, case)
        energies = Energies(engine, 1, len(ids), _transitions(engine, options), options.max_tokens)
        spend = Spend(bench.policy.gate_model, Usage(len(ids), 0), energies.tflop)
        case.reserve(spend)

        def steps() -> Steps[Measured]:
            return Measured(kind((yield from _read(engine, ids, energies))), {name: spend})

        return engine.job(steps(), case.call, len(ids))

    return run_each(engine, cases, job)


def _read(engine: Engine, ids: tuple[int, ...], energies: Energies) -> Steps[np.ndarray]:
    (readout,) = yield from engine.read([Text(ids, hooks=[energies.hook])])
    return joined(readout.hooked[0])


def text_energies(
    engine: Engine, texts: Sequence[tuple[str, str]], transitions: range | None = None, max_tokens: int = 32
) -> list[np.ndarray]:
    """[tokens, transitions] for each (context, text). The context is read and not scored; no chat template is used."""
    jobs = []
    for context, text in texts:
        opening = (start_token(engine), *engine.chat.encode_text(context))
        ids = opening + engine.chat.encode_text(text)
        if not len(opening) < len(ids) <= engine.chat.context:
            raise TooLong(f"a text is empty, or longer than the {engine.chat.context:,} tokens of {engine.name}")
        energies = Energies(engine, len(opening), len(ids), transitions or range(engine.lens.depth), max_tokens)
        jobs.append(engine.job(_read(engine, ids, energies), Call(), len(ids)))
    found = []
    for one in engine.run(jobs):
        if isinstance(one, KenrouteError):
            raise one
        found.append(one)
    return found


answer_beliefs = partial(_of_answer, "bte", AnswerBeliefs)
answer_profile = partial(_of_answer, "bte_profile", AnswerBeliefProfile)
query_beliefs = partial(_of_query, "query_bte", QueryBeliefs)
query_profile = partial(_of_query, "query_bte_profile", QueryBeliefProfile)
