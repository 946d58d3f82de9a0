"""The gate: all that the `when` signals need from the model, in one forward call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kenroute.errors import KenrouteError, SignalError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.models.engine.chat_format import Ids, common_length
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.reading import Readout, Tap, Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.policies import prompts
from kenroute.policies.schema import Policy
from kenroute.queries import Message, Query
from kenroute.records import Usage
from kenroute.signals.evidence import Assessment, Evidence, QueryState, QueryTokens, QuickAnswer

# The texts that a gate may read. Each name is also its unit of work.
PROMPT, ASSESSMENT, QUICK = "prompt", "gate:assessment", "gate:quick"
_PROBES = {ASSESSMENT: "internal_confidence", QUICK: "first_token_entropy"}  # whose options word each
_TOP_TOKENS = 20


class Layout:
    """Where one query stands in each of the gate's texts."""

    def __init__(self, policy: Policy, engine: Engine, query: Query) -> None:
        self.policy, self.engine, self.query = policy, engine, query
        self.shared = policy.gate.layout == "shared"
        self.home = PROMPT if self.shared else ASSESSMENT  # where the question's own tokens are read
        quick = policy.options("first_token_entropy").prompt
        already_quick = self.shared and policy.generation.system == quick.system and quick.user == "{query}"
        self.quick = PROMPT if already_quick else QUICK
        self.probe_layer = round(engine.lens.depth * 2 / 3)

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
class Probe:
    """How one kind of evidence is read: where, and what to make of the tap's parts."""

    text: str
    tap: Tap
    finish: Callable[[list[Any], Readout], Evidence]
    wants_logits: bool = False


def _assessment(layout: Layout) -> Probe:
    options, lens = layout.policy.options("internal_confidence"), layout.engine.lens
    words = [layout.engine.chat.first_token(word) for word in options.words]
    if words[0] == words[1]:
        raise SignalError(f"{options.words} start with the same token; choose other internal_confidence.words")
    end = len(layout.ids(ASSESSMENT))

    def margins(states: Tensor, _: int) -> Tensor:
        logits = lens.logits_of(lens.normed(states) if options.lens == "normed" else states, words)
        return logits[..., 0] - logits[..., 1]

    span = Span(max(end - options.positions, 0), end, tuple(range(lens.depth + 1)))
    return Probe(ASSESSMENT, Tap(span, margins), lambda parts, _: Assessment(torch.cat(parts).cpu().numpy()))


def _quick_answer(layout: Layout) -> Probe:
    def finish(parts: list[Tensor], readout: Readout) -> QuickAnswer:
        logprobs = readout.logits.log_softmax(0)
        top = readout.logits.topk(_TOP_TOKENS)
        return QuickAnswer(
            entropy=float(torch.special.entr(logprobs.exp()).sum()),
            top_logits=top.values.numpy(),
            top_logprobs=logprobs[top.indices].numpy(),
            top_tokens=tuple(layout.engine.chat.decode([token]) for token in top.indices.tolist()),
            state=parts[0][0, 0].float().cpu().numpy(),
            question=layout.query.question,
        )

    end = len(layout.ids(layout.quick))
    return Probe(layout.quick, Tap(Span(end - 1, end, (layout.probe_layer,))), finish, wants_logits=True)


def _query_tokens(layout: Layout) -> Probe:
    (start, stop), ids, lens = layout.question, layout.ids(layout.home), layout.engine.lens

    def score(states: Tensor, first: int) -> Tensor:
        return lens.score(states[:, 0], ids[first + 1 : first + 1 + len(states)])[0].cpu()

    tap = Tap(Span(start, stop - 1, (lens.depth,)), score)
    return Probe(layout.home, tap, lambda parts, _: QueryTokens(torch.cat([torch.empty(0), *parts]).numpy()))


def _query_state(layout: Layout) -> Probe:
    start, stop = layout.question
    tap = Tap(Span(start, stop, (layout.probe_layer,)), lambda states, _: states[:, 0].float().sum(0))
    return Probe(
        layout.home, tap, lambda parts, _: QueryState((torch.stack(parts).sum(0) / (stop - start)).cpu().numpy())
    )


PROBES: Mapping[type[Evidence], Callable[[Layout], Probe]] = {
    Assessment: _assessment,
    QuickAnswer: _quick_answer,
    QueryTokens: _query_tokens,
    QueryState: _query_state,
}
Found = dict[type[Evidence], Measured]


def read_gate(bench: Workbench, kinds: Sequence[type[Evidence]], cases: Sequence[Case]) -> list[Found]:
    jobs: list[Job[Found] | KenrouteError] = []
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


def _job(layout: Layout, kinds: Sequence[type[Evidence]], case: Case) -> Job[Found]:
    engine, model = layout.engine, layout.policy.gate_model
    probes = {kind: PROBES[kind](layout) for kind in kinds}
    trunk = [PROMPT] * layout.shared
    keep = layout.shared and case.will_answer
    texts = {}
    for name in dict.fromkeys([*trunk, *(probe.text for probe in probes.values())]):
        text, own = layout.text(name), [probe for probe in probes.values() if probe.text == name]
        for_answer = keep and name == PROMPT
        taps = [probe.tap for probe in own] + [Tap(Span(len(text.ids) - 1, len(text.ids)))] * for_answer
        texts[name] = replace(text, taps=taps, wants_logits=for_answer or any(p.wants_logits for p in own))
    tokens = sum(len(text.ids) for text in texts.values())
    case.reserve(Spend(model, Usage(tokens, 0)))

    def steps() -> Steps[Found]:
        readouts = dict(zip(texts, (yield from engine.read(list(texts.values()))), strict=True))
        if keep:
            case.resume = engine.hold(readouts[PROMPT], readouts[PROMPT].tapped[-1][0])
        spent = {name: Spend(model, Usage(len(r.ids) - r.reused, 0)) for name, r in readouts.items()}
        found = {}
        for kind, probe in probes.items():
            readout = readouts[probe.text]
            parts = readout.tapped[texts[probe.text].taps.index(probe.tap)]
            found[kind] = Measured(probe.finish(parts, readout), {name: spent[name] for name in (*trunk, probe.text)})
        return found

    return engine.job(steps(), case.call, tokens)
