"""The gate: all that the `when` signals need from the model, in one forward call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kenroute.errors import KenrouteError, SignalError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.capture import feature_layer
from kenroute.measures.inside.second_pass import joined, logprob_hook
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Message, Query
from kenroute.models.chat.chat_format import Ids, common_length
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.lens import log_softmax
from kenroute.models.engine.reading import Hook, Readout, Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.policies import prompts
from kenroute.policies.schema import Policy
from kenroute.records import Usage
from kenroute.signals.evidence import Assessment, Evidence, QueryState, QueryTokens, QuickAnswer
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

    def messages(self, text: str, question: str) -> tuple[Message, ...]:
        if not self.shared:
            options = self.policy.options(_PROBES[text])
            return prompts.probe_messages(options.prompt, options.examples, self.query.history, question)
        turn = replace(self.query.messages[self.query.turn], text=question)
        trunk = prompts.answer_messages(self.policy.generation, Query((*self.query.messages[: self.query.turn], turn)))
        return trunk if text == PROMPT else prompts.branch_messages(trunk, self.policy.options(_PROBES[text]).prompt)

    def ids(self, text: str) -> Ids:
        return self.engine.chat.fit(self.messages(text, self.query.question))

    def text(self, name: str) -> Text:
        if self.shared and name != PROMPT:
            return Text(self.ids(name), branch=True)
        blank = Layout(self.policy, self.engine, Query((Message("user", prompts.BLANK),)))
        return Text(self.ids(name), self.engine.prefix(blank.messages(name, prompts.BLANK)))

    @cached_property
    def question(self) -> tuple[int, int]:
        """Its span in the home text: what differs from the same text with a blank question. Never empty."""
        ids, blank = self.ids(self.home), self.engine.chat.encode(self.messages(self.home, prompts.BLANK))
        start = min(common_length(ids, blank), len(ids) - 1)
        return start, max(start + 1, len(ids) - common_length(ids[::-1], blank[::-1]))


@dataclass(frozen=True)
class Reader:
    """How one kind of evidence is read: where, and what to make of the hook's parts."""

    text: str
    hook: Hook
    finish: Callable[[list[Any], Readout], Evidence]
    wants_logits: bool = False


def _assessment(layout: Layout) -> Reader:
    options, lens = layout.policy.options("internal_confidence"), layout.engine.lens
    words = [layout.engine.chat.first_token(word) for word in options.words]
    if words[0] == words[1]:
        raise SignalError(f"{options.words} start with the same token; choose other internal_confidence.words")
    end = len(layout.ids(ASSESSMENT))

    def margins(states: np.ndarray, _: int) -> np.ndarray:
        logits = lens.logits_of(lens.normed(states) if options.lens == "normed" else states, words)
        return logits[..., 0] - logits[..., 1]

    span = Span(max(end - options.positions, 0), end, tuple(range(lens.depth + 1)))
    return Reader(ASSESSMENT, Hook(span, margins), lambda parts, _: Assessment(joined(parts)))


def _quick_answer(layout: Layout) -> Reader:
    def finish(parts: list[np.ndarray], readout: Readout) -> QuickAnswer:
        logprobs = log_softmax(readout.logits)
        top = np.argpartition(-logprobs, TOP_K)[:TOP_K]
        top = top[np.argsort(-logprobs[top])]
        return QuickAnswer(
            entropy=float(-(np.exp(logprobs) * logprobs).sum()),
            top_logits=readout.logits[top],
            top_logprobs=logprobs[top],
            top_tokens=tuple(layout.engine.chat.decode([token]) for token in top.tolist()),
            state=parts[0][0, 0],
            question=layout.query.question,
        )

    end = len(layout.ids(layout.quick))
    return Reader(layout.quick, Hook(Span(end - 1, end, (layout.feature_layer,))), finish, wants_logits=True)


def _query_tokens(layout: Layout) -> Reader:
    start, stop = layout.question
    hook = logprob_hook(layout.ids(layout.home), start + 1, stop)
    return Reader(layout.home, hook, lambda parts, _: QueryTokens(joined(parts)))


def _query_state(layout: Layout) -> Reader:
    start, stop = layout.question
    hook = Hook(Span(start, stop, (layout.feature_layer,)), lambda states, _: states[:, 0].sum(0))
    return Reader(layout.home, hook, lambda parts, _: QueryState(np.sum(parts, axis=0) / (stop - start)))


READERS: Mapping[type[Evidence], Callable[[Layout], Reader]] = {
    Assessment: _assessment,
    QuickAnswer: _quick_answer,
    QueryTokens: _query_tokens,
    QueryState: _query_state,
}
ByKind = dict[type[Evidence], Measured]


def read_gate(bench: Workbench, kinds: Sequence[type[Evidence]], cases: Sequence[Case]) -> list[ByKind]:
    jobs: list[Job[ByKind] | KenrouteError] = []
    try:
        engine = bench.local().engine
    except KenrouteError as error:
        return [dict.fromkeys(kinds, Measured(error)) for _ in cases]
    for case in cases:
        try:
            jobs.append(_job(Layout(bench.policy, engine, case.query), kinds, case))
        except KenrouteError as error:
            jobs.append(error)
    return [dict.fromkeys(kinds, Measured(f)) if isinstance(f, KenrouteError) else f for f in engine.run(jobs)]


def _job(layout: Layout, kinds: Sequence[type[Evidence]], case: Case) -> Job[ByKind]:
    engine, model = layout.engine, layout.policy.gate_model
    readers = {kind: READERS[kind](layout) for kind in kinds}
    trunk = [PROMPT] if layout.shared else []
    keep = layout.shared and case.will_answer
    texts = {}
    for name in dict.fromkeys([*trunk, *(reader.text for reader in readers.values())]):
        text = layout.text(name)
        own = [reader for reader in readers.values() if reader.text == name]
        hooks = [reader.hook for reader in own]
        wants_logits = any(reader.wants_logits for reader in own)
        if keep and name == PROMPT:  # the answer starts from this position
            hooks.append(Hook(Span(len(text.ids) - 1, len(text.ids))))
            wants_logits = True
        texts[name] = replace(text, hooks=hooks, wants_logits=wants_logits)
    tokens = sum(len(text.ids) for text in texts.values())
    case.reserve(Spend(model, Usage(tokens, 0)))

    def steps() -> Steps[ByKind]:
        readouts = dict(zip(texts, (yield from engine.read(list(texts.values()))), strict=True))
        if keep:
            case.resume = engine.hold(readouts[PROMPT], readouts[PROMPT].hooked[-1][0])
        spent = {name: Spend(model, Usage(len(r.ids) - r.reused, 0)) for name, r in readouts.items()}
        found = {}
        for kind, reader in readers.items():
            readout = readouts[reader.text]
            parts = readout.hooked[texts[reader.text].hooks.index(reader.hook)]
            found[kind] = Measured(reader.finish(parts, readout), {name: spent[name] for name in (*trunk, reader.text)})
        return found

    return engine.job(steps(), case.call, tokens)
