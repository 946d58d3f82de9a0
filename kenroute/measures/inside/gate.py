"""The gate: all that the `when` signals need from the model, in one forward call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from kenroute.errors import SignalError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.capture import feature_layer
from kenroute.measures.inside.second_pass import run_each
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Message, Query, Turns
from kenroute.models.chat.chat_format import Ids, common_length
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.reading import Text
from kenroute.models.engine.runner import Span, log_softmax
from kenroute.models.engine.scheduler import Job
from kenroute.policies import prompts
from kenroute.policies.schema import Policy
from kenroute.records import Usage
from kenroute.signals.evidence import (
    Assessment,
    AssessmentState,
    Evidence,
    Kind,
    PromptState,
    QueryState,
    QueryTokens,
    QuickAnswer,
)
from kenroute.signals.methods.quick_answer import TOP_K

# The texts that a gate may read. Each name is also its unit of work.
PROMPT, ASSESSMENT, QUICK = "prompt", "gate:assessment", "gate:quick"
_PROBES = {ASSESSMENT: "internal_confidence", QUICK: "first_token_entropy"}  # whose options word each


class Layout:
    """Where one query stands in each of the gate's texts."""

    def __init__(self, policy: Policy, engine: Engine, query: Query) -> None:
        self.policy, self.engine, self.query = policy, engine, query
        self.shared = policy.gate.layout == "shared"
        self.home = PROMPT if self.shared else ASSESSMENT  # where the question's own tokens are read
        quick = policy.options("first_token_entropy").prompt
        already_quick = self.shared and policy.generation.system == quick.system and quick.user == "{query}"
        self.quick = PROMPT if already_quick else QUICK
        self.feature_layer = feature_layer(engine.lens.depth)
        self.texts: dict[str, Text] = {}  # those that a signal has asked for, a trunk before its branches

    def messages(self, text: str, question: str) -> Turns:
        if not self.shared:
            options = self.policy.options(_PROBES[text])
            return prompts.probe_messages(options.prompt, options.examples, self.query.history, question)
        turn = replace(self.query.messages[self.query.turn], text=question)
        trunk = prompts.answer_messages(self.policy.generation, Query((*self.query.messages[: self.query.turn], turn)))
        return trunk if text == PROMPT else prompts.branch_messages(trunk, self.policy.options(_PROBES[text]).prompt)

    def ids(self, text: str) -> Ids:
        return self.engine.chat.fit(self.messages(text, self.query.question))

    def text(self, name: str) -> Text:
        if name not in self.texts:
            ids = self.ids(name)
            if self.shared and name != PROMPT:
                prefix: Text | None = self.text(PROMPT)
            else:
                blank = Layout(self.policy, self.engine, Query((Message("user", prompts.BLANK),)))
                prefix = self.engine.prefix(blank.messages(name, prompts.BLANK))
            self.texts[name] = Text(ids, prefix)
        return self.texts[name]

    @cached_property
    def question(self) -> tuple[int, int]:
        """Its span in the home text: what differs from the same text with a blank question. Never empty."""
        ids, blank = self.ids(self.home), self.engine.chat.encode(self.messages(self.home, prompts.BLANK))
        start = min(common_length(ids, blank), len(ids) - 1)
        return start, max(start + 1, len(ids) - common_length(ids[::-1], blank[::-1]))


_Reader = tuple[str, Callable[[], Evidence]]  # the name of a text, and what to make of it once it has been read


def _assessment(layout: Layout) -> _Reader:
    options, lens = layout.policy.options("internal_confidence"), layout.engine.lens
    words = [layout.engine.chat.first_token(word) for word in options.words]
    if words[0] == words[1]:
        raise SignalError(f"{options.words} start with the same token; choose other internal_confidence.words")

    def margins(states: np.ndarray, _: int) -> np.ndarray:
        logits = lens.logits_of(lens.normed(states) if options.lens == "normed" else states, words)
        return logits[..., 0] - logits[..., 1]

    span = layout.text(ASSESSMENT).last(options.positions, tuple(range(lens.depth + 1)), margins)
    return ASSESSMENT, lambda: Assessment(span.value)


def _quick_answer(layout: Layout) -> _Reader:
    text = layout.text(layout.quick)
    text.wants_logits = True
    state = text.last(1, (layout.feature_layer,))

    def finish() -> QuickAnswer:
        logprobs = log_softmax(text.logits)
        top = np.argpartition(-logprobs, TOP_K)[:TOP_K]
        top = top[np.argsort(-logprobs[top])]
        return QuickAnswer(
            entropy=float(-(np.exp(logprobs) * logprobs).sum()),
            top_logits=text.logits[top],
            top_logprobs=logprobs[top],
            top_tokens=tuple(layout.engine.chat.decode([token]) for token in top.tolist()),
            state=state.value[0, 0],
            question=layout.query.question,
        )

    return layout.quick, finish


def _query_tokens(layout: Layout) -> _Reader:
    start, stop = layout.question
    logprobs = layout.text(layout.home).scoring(start + 1, stop)
    return layout.home, lambda: QueryTokens(logprobs.value)


def _query_state(layout: Layout) -> _Reader:
    start, stop = layout.question
    sums = layout.text(layout.home).watch(Span(start, stop, (layout.feature_layer,), lambda states, _: states.sum(0)))
    return layout.home, lambda: QueryState(sums.value.sum(0) / (stop - start))


def _prompt_state(layout: Layout) -> _Reader:
    state = layout.text(layout.home).last(1, (layout.feature_layer,))
    return layout.home, lambda: PromptState(state.value[0, 0])


def _assessment_state(layout: Layout) -> _Reader:
    state = layout.text(ASSESSMENT).last(1, (layout.feature_layer,))
    return ASSESSMENT, lambda: AssessmentState(state.value[0, 0])


_READERS = {
    Assessment: _assessment,
    AssessmentState: _assessment_state,
    PromptState: _prompt_state,
    QuickAnswer: _quick_answer,
    QueryTokens: _query_tokens,
    QueryState: _query_state,
}
ByKind = dict[Kind, Measured]


def read_gate(bench: Workbench, kinds: Sequence[Kind], cases: Sequence[Case]) -> list[ByKind]:
    engine = bench.local().engine
    found = run_each(engine, cases, lambda case: _job(Layout(bench.policy, engine, case.query), kinds, case))
    return [dict.fromkeys(kinds, one) if isinstance(one, Measured) else one for one in found]


def _job(layout: Layout, kinds: Sequence[Kind], case: Case) -> Job[ByKind]:
    readers = {kind: _READERS[kind](layout) for kind in kinds}
    engine, model, texts = layout.engine, layout.policy.gate_model, layout.texts
    trunk = [PROMPT] if layout.shared else []
    keep = layout.shared and case.will_answer
    if keep:  # the answer starts from this position
        texts[PROMPT].last(1)
        texts[PROMPT].wants_logits = True
    case.reserve(Spend(model, Usage(sum(len(text.ids) for text in texts.values()), 0)))

    def finish() -> ByKind:
        if keep:
            case.resume = engine.hold(texts[PROMPT])
        spent = {name: Spend(model, Usage(len(text.ids) - text.reused, 0)) for name, text in texts.items()}
        found = {}
        for kind, (own, evidence) in readers.items():
            found[kind] = Measured(evidence(), {name: spent[name] for name in (*trunk, own)})
        return found

    return engine.reading(list(texts.values()), case.call, finish)
