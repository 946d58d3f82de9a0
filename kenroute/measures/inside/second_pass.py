"""Reading a text through a local model once more, for many cases at once, and booking the work."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from kenroute.errors import KenrouteError, Unsupported
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.capture import capture_for
from kenroute.measures.workbench import Workbench
from kenroute.models.chat.chat_format import MAX_CHARACTERS_PER_TOKEN, ChatFormat, Ids, common_length
from kenroute.models.engine.engine import Engine, Forced
from kenroute.models.engine.reading import Text
from kenroute.models.engine.scheduler import Job
from kenroute.records import T, Usage
from kenroute.signals.evidence import AnswerGeometry, AnswerLogprobs, Evidence, Kind, ProxyReading


class _Held(Evidence):
    text: Text


class SecondPass:
    """A route's `prompt` and the `tokens` of its answer, before the local model that gave it.

    The first pass over a prompt keeps it for the others. With no route, the gate's model reads the question alone,
    after a start token that takes the place where attention sinks.
    """

    def __init__(self, bench: Workbench, route: str | None, case: Case) -> None:
        self.policy, self.route, self.case = bench.policy, route, case
        self.model = _model(bench, route)
        local = bench.local(self.model)
        self.engine = local.engine
        self.prompt_work: dict[str, Spend] = {}
        self._fixed, self._shared = None, 0
        if route is None:
            self.prompt: Ids = (local.chat.start,)
            self.tokens = _question_tokens(local.chat, case.query.question)
            return
        answered = case.answered[route]
        self.prompt, self.tokens = local.ids(answered.prompt), answered.generation.tokens
        self._fixed = self.engine.prefix(answered.prompt.fixed)
        if self.engine.runner.can_branch:
            self._shared = len(self.prompt) - 1  # each pass needs the last token's output
        cached = self._reused(self._fixed.ids) if self._fixed else 0
        self.prompt_work[f"reread:{route}"] = Spend(self.model, Usage(self._shared - cached, 0))

    def _reused(self, ids: Ids) -> int:
        return min(common_length(ids, self.prompt), self._shared)

    def new_tokens(self, ids: Ids) -> int:
        """How many of these ids the shared reading of the prompt leaves to compute."""
        return len(ids) - self._reused(ids)

    def read(self, text: Text, finish: Callable[[], T]) -> Job[T]:
        held = self.case.measured.get((_Held, self.route))
        text.prefix = self._fixed
        if held and isinstance(held.evidence, _Held):
            text.prefix = copy(held.evidence.text)
            text.prefix.ids = self.prompt[: self._shared]

        def keep() -> T:
            has_prompt = text.ids[: len(self.prompt)] == self.prompt
            if not held and self._shared and has_prompt and self.engine.hold(text):
                self.case.measured[_Held, self.route] = Measured(_Held(text))
            return finish()

        return self.engine.reading([text], self.case.call, keep)

    def job(self, name: str, text: Text, evidence: Callable[[], Evidence], tflop: float = 0.0) -> Job[Measured]:
        """Pay for reading the text, and read it. `tflop` is arithmetic besides the model's own pass."""
        unit = f"{name}:{self.route}" if self.route else name
        work = self.prompt_work | {unit: Spend(self.model, Usage(self.new_tokens(text.ids), 0), tflop)}
        for spend in work.values():
            self.case.reserve(spend)
        return self.read(text, lambda: Measured(evidence(), work))


def second_pass(job: Callable[[SecondPass], Job[Measured]]) -> Callable[..., list[Measured]]:
    """The measure that runs this job for every case."""

    def measure(bench: Workbench, route: str | None, cases: Sequence[Case]) -> list[Measured]:
        engine = bench.local(_model(bench, route)).engine
        return run_each(engine, cases, lambda case: job(SecondPass(bench, route, case)))

    return measure


def run_each(engine: Engine, cases: Sequence[Case], job: Callable[[Case], Job[T]]) -> list[T | Measured]:
    """A case that fails, before its job or in it, spares the others. Its error comes as a `Measured`."""
    jobs: dict[Case, Job] = {}
    outcomes: dict[Case, Any] = {}
    for case in cases:
        try:
            jobs[case] = job(case)
        except KenrouteError as error:
            outcomes[case] = error
    outcomes.update(zip(jobs, engine.run(list(jobs.values())), strict=True))
    return [Measured(one) if isinstance(one, KenrouteError) else one for one in (outcomes[case] for case in cases)]


def _model(bench: Workbench, route: str | None) -> str:
    return bench.policy.model_of(route) if route else bench.policy.gate_model


def _question_tokens(chat: ChatFormat, question: str) -> Ids:
    if len(question) <= MAX_CHARACTERS_PER_TOKEN * chat.context:
        ids = chat.encode_text(question)
        if 0 < len(ids) < chat.context:
            return ids
    raise Unsupported(f"the question has no text, or more than the {chat.context:,} tokens that {chat.name} reads")


def reread(
    bench: Workbench, model: str, route: str, kinds: Collection[Kind], cases: Sequence[Case]
) -> list[Forced | Measured]:
    """What `model` would have captured had it given the route's answer."""
    local, capture = bench.local(model), capture_for(bench.policy, kinds)
    engine, own = local.engine, bench.policy.model_of(route) == model

    def job(case: Case) -> Job[Forced]:
        prompt, answer = case.answered[route].prompt, case.answered[route].generation
        if prompt.media:
            raise Unsupported(f"{local.name} reads text only, so it cannot check an answer about an image")
        tokens = answer.tokens if own else local.chat.encode_text(answer.text)
        if not own and (answer.finish_reason != "length" or not tokens):
            tokens += (local.chat.eos,)
        ids = local.chat.fit(prompt.messages, len(tokens), prompt.settings)
        case.reserve(Spend(model, Usage(len(ids) + len(tokens), 0)))
        return engine.force(ids, engine.prefix(prompt.fixed), tokens, capture, case.call)

    return run_each(engine, cases, job)


def recapture(bench: Workbench, route: str, kinds: Collection[Kind], cases: Sequence[Case]) -> None:
    """Give recorded answers the evidence that serving captures for nothing while it decodes."""
    for case, again in zip(cases, reread(bench, bench.policy.model_of(route), route, kinds, cases), strict=True):
        if isinstance(again, Measured):
            case.measured |= {(kind, route): again for kind in kinds}
            continue
        answered = case.answered[route]
        evidence = {**answered.generation.evidence, **again.evidence}
        generation = replace(answered.generation, evidence=evidence, logprobs=again.logprobs)
        case.answered[route] = replace(answered, generation=generation)


def proxy_reading(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    gate, found = bench.policy.gate_model, []
    for reading in reread(bench, gate, route, (AnswerLogprobs, AnswerGeometry), cases):
        if isinstance(reading, Measured):
            found.append(reading)
            continue
        geometry = reading.evidence[AnswerGeometry]
        assert isinstance(geometry, AnswerGeometry)
        spend = Spend(gate, Usage(reading.computed, 0))
        found.append(Measured(ProxyReading(reading.logprobs, geometry), {f"proxy:{route}": spend}))
    return found
