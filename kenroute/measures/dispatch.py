"""Which measurement gives each kind of evidence. Each is made once per request and scope."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module

from kenroute.errors import KenrouteError, SignalError
from kenroute.measures.answers import retrieved
from kenroute.measures.case import Case, Measured
from kenroute.measures.pool import context_of, opinions, prompt_size, query_embedding
from kenroute.measures.workbench import Workbench
from kenroute.retrievers.pasted import pasted_passages
from kenroute.signals.evidence import (
    AnswerAttention,
    AnswerBeliefProfile,
    AnswerBeliefs,
    AnswerLogprobs,
    AnswerText,
    Context,
    Evidence,
    Kind,
    Opinions,
    Pasted,
    PromptSize,
    ProxyReading,
    QueryAttention,
    QueryBeliefProfile,
    QueryBeliefs,
    QueryEmbedding,
    QueryLength,
    QueryText,
    Retrieved,
    SampledPairs,
    Samples,
    Support,
    TrueFalseLogits,
)

Measure = Callable[[Workbench, str | None, Sequence[Case]], list[Measured]]  # (bench, scope, cases)
Wanted = tuple[Kind, str | None]  # (kind, scope)


def _query_text(bench: Workbench, _: str, case: Case) -> Evidence:
    return QueryText(case.query.question, case.query.settings.is_structured)


def _query_length(bench: Workbench, _: str, case: Case) -> Evidence:
    text = "\n".join([*(turn.text for turn in case.query.history), case.query.question])
    return QueryLength(len(bench.local().chat.encode_text(text)))


def _answer_text(bench: Workbench, route: str, case: Case) -> Evidence:
    attempt = case.answered[route]
    answer = attempt.generation
    steps = len(answer.tokens) or answer.usage.output_tokens
    passages = attempt.passages
    if not passages and "passage_overlap" in bench.policy.route(route).signal_names:
        passages = pasted_passages(case.query)
    return AnswerText(case.query.question, answer.text, answer.finish_reason, steps, passages)


def _pasted(bench: Workbench, _: str, case: Case) -> Evidence:
    query = case.query
    return Pasted(len(pasted_passages(query)), sum(message.role == "tool" for message in query.messages[query.turn :]))


def _free(read: Callable[..., Evidence]) -> Measure:
    """A measure that costs nothing, and so gains nothing from a batch."""
    return lambda bench, scope, cases: [Measured(read(bench, scope, case)) for case in cases]


def _later(module: str, name: str) -> Measure:
    """A measure whose module imports torch, which a policy of remote models never needs."""
    return lambda *arguments: getattr(import_module(f"kenroute.measures.{module}"), name)(*arguments)


MEASURES: Mapping[Kind, Measure] = {
    QueryText: _free(_query_text),
    Pasted: _free(_pasted),
    QueryLength: _free(_query_length),
    PromptSize: _free(prompt_size),
    Context: _free(lambda bench, _, case: context_of(case.query)),
    QueryEmbedding: query_embedding,
    Retrieved: retrieved,
    Opinions: _free(opinions),
    AnswerText: _free(_answer_text),
    ProxyReading: _later("inside.second_pass", "proxy_reading"),
    TrueFalseLogits: _later("inside.studied", "true_false_logits"),
    AnswerAttention: _later("inside.studied", "answer_attention"),
    QueryAttention: _later("inside.studied", "query_attention"),
    AnswerBeliefs: _later("inside.studied", "answer_beliefs"),
    AnswerBeliefProfile: _later("inside.studied", "answer_profile"),
    QueryBeliefs: _later("inside.studied", "query_beliefs"),
    QueryBeliefProfile: _later("inside.studied", "query_profile"),
    Samples: _later("samples", "samples"),
    SampledPairs: _later("samples", "sampled_pairs"),
    Support: _later("support.measure", "support"),
}


def measure(bench: Workbench, wanted: Sequence[Wanted], cases: Sequence[Case]) -> None:
    """Fill each case's `measured`. A failure is stored in place of the evidence."""
    groups: dict[tuple[object, str | None], list[Kind]] = {}
    for kind, scope in dict.fromkeys(wanted):
        together = kind.source if kind.source in ("gate", "generation") else kind
        groups.setdefault((together, scope), []).append(kind)
    for (_, scope), kinds in groups.items():
        if todo := [case for case in cases if any((kind, scope) not in case.measured for kind in kinds)]:
            try:
                _measure_group(bench, kinds, scope, todo)
            except KenrouteError as error:
                for case in todo:
                    case.measured |= {(kind, scope): Measured(error) for kind in kinds}


def _measure_group(bench: Workbench, kinds: list[Kind], scope: str | None, cases: list[Case]) -> None:
    if kinds[0].source == "gate":
        from kenroute.measures.inside.gate import read_gate

        for case, found in zip(cases, read_gate(bench, kinds, cases), strict=True):
            case.measured |= {(kind, scope): one for kind, one in found.items()}
    elif kinds[0].source == "generation":
        _from_generation(bench, kinds, scope or "", cases)
    else:
        for case, one in zip(cases, MEASURES[kinds[0]](bench, scope, cases), strict=True):
            case.measured[kinds[0], scope] = one


def _from_generation(bench: Workbench, kinds: list[Kind], route: str, cases: list[Case]) -> None:
    def captured(case: Case, kind: Kind) -> object:
        answer = case.answered[route].generation
        if kind is AnswerLogprobs and answer.logprobs is not None and len(answer.logprobs):
            return AnswerLogprobs(answer.logprobs)
        return answer.evidence.get(kind)

    recorded = [c for c in cases if c.answered[route].generation.tokens and not all(captured(c, k) for k in kinds)]
    if recorded:
        from kenroute.measures.inside.second_pass import recapture

        recapture(bench, route, {*kinds, AnswerLogprobs}, recorded)
    absent = SignalError(
        f"{bench.backend(bench.policy.model_of(route)).name} gave no log-probabilities; "
        "verify with proxy_glu or proxy_logprob, or use a server that gives them"
    )
    for case in cases:
        for kind in kinds:
            evidence = captured(case, kind)
            case.measured.setdefault((kind, route), Measured(evidence if isinstance(evidence, Evidence) else absent))
