"""What the measures that read a route's prompt again have in common: the first of them keeps it for the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kenroute.errors import KenrouteError, Unsupported
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.models.chat.chat_format import Ids, common_length
from kenroute.models.engine.decoding import Resume
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.reading import Hook, Prefix, Readout, Text, scoring
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.records import Usage
from kenroute.signals.evidence import Evidence


@dataclass(frozen=True)
class _Held(Evidence):
    resume: Resume | None


class SecondPass:
    """A route's prompt and answer, before the local model that gave it."""

    def __init__(self, bench: Workbench, route: str, case: Case) -> None:
        self.model, self.route, self.case = bench.policy.route(route).model, route, case
        local, answered = bench.local(self.model), case.answered[route]
        self.engine, self.ids, self.tokens = local.engine, local.ids(answered.prompt), answered.generation.tokens
        self._fixed = self.engine.prefix(answered.prompt.fixed)
        # All but the prompt's last token, whose output each pass needs.
        self._shared = len(self.ids) - 1 if self.engine.runner.can_branch else 0
        fixed = min(common_length(self._fixed.ids, self.ids), self._shared) if self._fixed else 0
        self.prompt_work = {f"reread:{route}": Spend(self.model, Usage(self._shared - fixed, 0))}

    def new_tokens(self, ids: Ids) -> int:
        """How many of these ids the shared reading of the prompt leaves to compute."""
        return len(ids) - min(common_length(ids, self.ids), self._shared)

    def read(self, ids: Ids, hooks: Sequence[Hook] = (), *, wants_logits: bool = False) -> Steps[Readout]:
        resume, prefix = None, self._fixed
        held = self.case.measured.get((_Held, self.route))
        if held and isinstance(held.evidence, _Held) and held.evidence.resume:
            resume = held.evidence.resume
            prefix = Prefix(self.ids[: self._shared], resume.readout.cache)
        (readout,) = yield from self.engine.read([Text(ids, prefix, hooks=hooks, wants_logits=wants_logits)])
        if resume is None and self._shared and ids[: len(self.ids)] == self.ids:
            kept = Readout(ids, readout.cache, readout.reused, [])
            self.case.measured[_Held, self.route] = Measured(_Held(self.engine.hold(kept, np.empty(0))))
        return readout

    def job(self, name: str, tokens: Ids, hooks: Sequence[Hook], finish: "Finish", tflop: float = 0.0) -> Job[Measured]:
        """Read the prompt and these tokens. `tflop` is arithmetic besides the model's own pass."""
        ids = self.ids + tokens
        work = self.prompt_work | {f"{name}:{self.route}": Spend(self.model, Usage(self.new_tokens(ids), 0), tflop)}
        for spend in work.values():
            self.case.reserve(spend)

        def steps() -> Steps[Measured]:
            return Measured(finish((yield from self.read(ids, hooks)).hooked), work)

        return self.engine.job(steps(), self.case.call, len(ids))


Finish = Callable[[list[list[np.ndarray]]], Evidence]  # from the hooks' parts


def logprob_hook(ids: Ids, start: int, stop: int) -> Hook:
    return Hook(scoring(ids, start, stop), lambda scores, _: scores[:, 0])


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A hook's parts, of which an empty span has none."""
    return np.concatenate(parts) if parts else np.empty(0, np.float32)


def question_ids(engine: Engine, case: Case) -> Ids:
    """The question alone, after a start token that takes the place where attention sinks."""
    chat, question = engine.chat, case.query.question
    ids = chat.encode_text(question) if len(question) <= 32 * chat.context else None
    if not ids or len(ids) >= chat.context:
        raise Unsupported(f"the question has no text, or more than the {chat.context:,} tokens that {chat.name} reads")
    return (start_token(engine), *ids)


def start_token(engine: Engine) -> int:
    return engine.chat.eos if engine.chat.bos is None else engine.chat.bos


def run_each(engine: Engine, cases: Sequence[Case], job: Callable[[Case], Job[Measured]]) -> list[Measured]:
    jobs: list[Job[Measured] | KenrouteError] = []
    for case in cases:
        try:
            jobs.append(job(case))
        except KenrouteError as error:
            jobs.append(error)
    return [Measured(found) if isinstance(found, KenrouteError) else found for found in engine.run(jobs)]


def answering_engine(bench: Workbench, route: str | None) -> Engine:
    return bench.local(bench.policy.route(route).model).engine
