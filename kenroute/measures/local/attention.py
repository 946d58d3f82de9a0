"""Attention weights of an answer or a question, reduced layer by layer so that no whole map is kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.local.second_pass import SecondPass, answering_engine, question_ids, run_each
from kenroute.measures.workbench import Workbench
from kenroute.models.engine.chat_format import Ids
from kenroute.models.engine.lens import Lens
from kenroute.models.engine.reading import Tap, Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.records import Usage
from kenroute.signals.evidence import AnswerAttention, QueryAttention


def _logprobs(lens: Lens, ids: Ids, start: int) -> Tap:
    """Of the ids from `start` on."""

    def score(states: Tensor, first: int) -> Tensor:
        return lens.score(states[:, 0], ids[first + 1 : first + 1 + len(states)])[0].cpu()

    return Tap(Span(start - 1, len(ids) - 1, (lens.depth,)), score)


def answer_attention(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    engine = answering_engine(bench, route)

    def finish(tapped: list[list[Tensor]]) -> AnswerAttention:
        # The first token's predecessor is the prompt.
        return AnswerAttention(torch.cat(tapped[0]).numpy(), torch.cat(tapped[1], dim=2)[..., 1:].cpu().numpy())

    def job(case: Case) -> Job[Measured]:
        again = SecondPass(bench, route, case)
        start, ids = len(again.ids), again.ids + again.tokens
        previous = Span(start, len(ids), attention=lambda w, first: w.diagonal(first - 1, 1, 2).clone())
        return again.job("rauq", again.tokens, [_logprobs(engine.lens, ids, start), Tap(previous)], finish)

    return run_each(engine, cases, job)


def query_attention(bench: Workbench, _: None, cases: Sequence[Case]) -> list[Measured]:
    engine = bench.local().engine

    def job(case: Case) -> Job[Measured]:
        ids = question_ids(engine, case)
        case.reserve(spend := Spend(bench.policy.gate_model, Usage(len(ids), 0)))
        received = Tap(Span(1, len(ids), attention=lambda w, _: w.mean(0).sum(0)), lambda kept, _: kept.mean(0).cpu())

        def steps() -> Steps[Measured]:
            (readout,) = yield from engine.read([Text(ids, taps=[_logprobs(engine.lens, ids, 2), received])])
            total = torch.zeros(len(ids))
            for part in readout.tapped[1]:
                total[: len(part)] += part
            mean = total / torch.arange(len(ids), 0, -1)
            logprobs = torch.cat([torch.empty(0), *readout.tapped[0]])
            return Measured(QueryAttention(logprobs.numpy(), mean[2:].numpy()), {"query_attention": spend})

        return engine.job(steps(), case.call, len(ids))

    return run_each(engine, cases, job)
