"""Attention weights of an answer or a question, reduced layer by layer so that no whole map is kept."""

from collections.abc import Sequence

import numpy as np

from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.second_pass import (
    SecondPass,
    answering_engine,
    joined,
    logprob_hook,
    question_ids,
    run_each,
)
from kenroute.measures.workbench import Workbench
from kenroute.models.engine.reading import Hook, Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.records import Usage
from kenroute.signals.evidence import AnswerAttention, QueryAttention


def _to_previous(weights: np.ndarray, first: int) -> np.ndarray:
    """[heads, positions, keys] -> [heads, positions]: each token's attention to the one before it."""
    return weights.diagonal(first - 1, 1, 2).copy()


def _received(weights: np.ndarray, _: int) -> np.ndarray:
    """[heads, positions, keys] -> [keys]"""
    return weights.mean(0).sum(0)


def answer_attention(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    engine = answering_engine(bench, route)

    def finish(hooked: list[list[np.ndarray]]) -> AnswerAttention:
        # The first token's predecessor is the prompt.
        return AnswerAttention(np.concatenate(hooked[0]), np.concatenate(hooked[1], axis=2)[..., 1:])

    def job(case: Case) -> Job[Measured]:
        again = SecondPass(bench, route, case)
        start, ids = len(again.ids), again.ids + again.tokens
        logprobs = logprob_hook(ids, start, len(ids))
        previous = Hook(Span(start, len(ids), attention=_to_previous))
        return again.job("rauq", again.tokens, [logprobs, previous], finish)

    return run_each(engine, cases, job)


def query_attention(bench: Workbench, _: None, cases: Sequence[Case]) -> list[Measured]:
    engine = bench.local().engine

    def job(case: Case) -> Job[Measured]:
        ids = question_ids(engine, case)
        spend = Spend(bench.policy.gate_model, Usage(len(ids), 0))
        case.reserve(spend)
        logprobs = logprob_hook(ids, 2, len(ids))
        received = Hook(Span(1, len(ids), attention=_received), lambda by_layer, _: by_layer.mean(0))

        def steps() -> Steps[Measured]:
            (readout,) = yield from engine.read([Text(ids, hooks=[logprobs, received])])
            total = np.zeros(len(ids), np.float32)
            for part in readout.hooked[1]:
                total[: len(part)] += part
            mean = total / np.arange(len(ids), 0, -1, dtype=np.float32)
            return Measured(QueryAttention(joined(readout.hooked[0]), mean[2:]), {"query_attention": spend})

        return engine.job(steps(), case.call, len(ids))

    return run_each(engine, cases, job)
