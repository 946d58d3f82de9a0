"""Further answers to a route's prompt, drawn from a local, a masked or a remote model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kenroute.capabilities import Capability
from kenroute.errors import KenrouteError, SignalError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.second_pass import SecondPass
from kenroute.measures.metering import Metered, PaidPairs, Serve, asked, in_lockstep, serve
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Query, Turns
from kenroute.models.backend import Capture, Prompt
from kenroute.models.chat.reply import StopText
from kenroute.models.encoders.headed import Fill, MaskedModel
from kenroute.models.encoders.nli import serving_nli
from kenroute.models.engine.reading import Text
from kenroute.models.engine.runner import Chunk, KVCache
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.models.loading.cache import shared
from kenroute.policies.prompts import fill
from kenroute.records import Usage
from kenroute.signals.encoders import EncoderSpec, Inquiry, Judge, unmarked
from kenroute.signals.evidence import SampledPairs, Samples
from kenroute.signals.studied.semantic import InformationOptions, MaskedSpec, SamplingOptions, effective_size
from kenroute.signals.studied.steering import (
    DrawAll,
    Filling,
    Tokens,
    Trajectory,
    draw_autoregressive,
    draw_masked,
    is_plain,
    sample,
)

_ROWS_AT_ONCE = 16  # their caches live between jobs, where the scheduler does not count them
_LEAST_EFFECTIVE = 0.4


class Sampler(Metered, ABC):
    """One row's source of answers. It yields requests, and counts what they use."""

    def __init__(self, bench: Workbench, route: str, case: Case, options: SamplingOptions) -> None:
        super().__init__(shared(serving_nli, options.nli), case)
        self.bench, self.route, self.options = bench, route, options
        self.model, self.prompt = bench.policy.model_of(route), case.answered[route].prompt
        self.limit = min(options.max_tokens, self.prompt.settings.max_tokens or options.max_tokens)
        self.usage = Usage()
        self.shared_work: dict[str, Spend] = {}

    @abstractmethod
    def draw(self, trajectory: Trajectory, first: str | None) -> Inquiry[str]: ...

    def together(self) -> DrawAll | None:
        """A way to draw all unsteered samples at once, where those that early stopping leaves unread cost little."""
        return None

    def follow_up(self, first: str | None) -> str:
        if first is not None and isinstance(self.options, InformationOptions):
            return "\n" + fill(self.options.follow_up, answer=first)
        return ""

    def messages(self, first: str | None) -> Turns:
        turns, at = list(self.prompt.messages), Query(self.prompt.messages).turn
        turns[at] = replace(turns[at], text=turns[at].text + self.follow_up(first))
        return tuple(turns)


class LocalSampler(Sampler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._engine = self.bench.local(self.model).engine
        self._starts: dict[str | None, Text] = {}

    def together(self) -> DrawAll | None:
        return self._draw_all if self._engine.runner.can_branch else None

    def draw(self, trajectory: Trajectory, first: str | None) -> Inquiry[str]:
        """Each step is a job of its own, so that rows can wait for the NLI model together, off the compute thread."""
        start, limit = yield from self._start(first, 1)
        cache = start.cache.fork(len(start.ids)) if self._engine.runner.can_branch else start.cache

        def logits_after(tokens: Tokens) -> Inquiry[np.ndarray]:
            self.usage += Usage(0, 1)
            return (yield self._engine.job(_step(cache, tokens[-1]), self.case.call, 1)) if tokens else start.logits

        return (yield from draw_autoregressive(trajectory, logits_after, partial(self._read, limit)))

    def _draw_all(self, trajectories: Sequence[Trajectory]) -> Inquiry[list[str]]:
        start, limit = yield from self._start(None, len(trajectories))
        tasks = [draw_autoregressive(one, asked, partial(self._read, limit)) for one in trajectories]
        return (yield self._engine.job(self._decode(start, tasks), self.case.call, limit * len(tasks)))

    def _decode(self, start: Text, tasks: Sequence[Inquiry[str]]) -> Steps[list[str]]:
        """One forward call a step for all samples. Those that have agreed so far share one row of it."""
        texts = [""] * len(tasks)
        waiting: dict[int, Tokens] = {number: next(task) for number, task in enumerate(tasks)}
        caches: dict[Tokens, KVCache] = {(): start.cache.fork(len(start.ids))}
        logits: dict[Tokens, np.ndarray] = {(): start.logits}
        while True:
            self.usage += Usage(0, len(logits))
            for number, tokens in list(waiting.items()):
                try:
                    waiting[number] = tasks[number].send(logits[tokens])
                except StopIteration as stop:
                    texts[number] = stop.value
                    del waiting[number]
            if not waiting:
                return texts
            heirs = {tokens[:-1]: tokens for tokens in waiting.values()}  # one branch keeps each cache; others fork it
            parents, caches = caches, {}
            for tokens in dict.fromkeys(waiting.values()):
                parent = parents[tokens[:-1]]
                caches[tokens] = parent if heirs[tokens[:-1]] == tokens else parent.fork(parent.length)
            chunks = {tokens: Chunk(cache, tokens[-1:], wants_logits=True) for tokens, cache in caches.items()}
            yield list(chunks.values())
            logits = {tokens: chunk.logits for tokens, chunk in chunks.items()}

    def _start(self, first: str | None, samples: int) -> Inquiry[tuple[Text, int]]:
        """The prompt, read once where the model can branch, and the most tokens that can follow it."""
        again, engine = SecondPass(self.bench, self.route, self.case), self._engine
        ids = engine.chat.fit(self.messages(first), 1)
        limit = min(self.limit, engine.chat.context - len(ids))
        if not self.shared_work:
            self.case.reserve(*again.prompt_work.values())
            self.shared_work = again.prompt_work
        new = 0 if first in self._starts else again.new_tokens(ids)
        self.case.reserve(Spend(self.model, Usage(new, limit * samples)))
        self.usage += Usage(new, 0)
        start = self._starts.get(first)
        if start is None:
            start = Text(ids, wants_logits=True)
            yield again.read(start, lambda: None)
        if engine.runner.can_branch:
            self._starts[first] = start
        return start, limit

    def _read(self, limit: int, tokens: Tokens) -> tuple[str, bool]:
        ended, text = tokens[-1] in self._engine.ends, StopText(self.prompt.settings.stop)
        text.add(self._engine.chat.decode(tokens[:-1] if ended else tokens), last=True)
        return text.text, ended or text.stopped or len(tokens) >= limit


def _step(cache: KVCache, token: int) -> Steps[np.ndarray]:
    yield [chunk := Chunk(cache, [token], wants_logits=True)]
    return chunk.logits


def masked_model(spec: MaskedSpec) -> MaskedModel:
    return shared(MaskedModel, EncoderSpec(hf=spec.hf, revision=spec.revision, device=spec.device))


class MaskedSampler(Sampler):
    def draw(self, trajectory: Trajectory, first: str | None) -> Inquiry[str]:
        spec = self.options.masked
        assert spec
        model, question = masked_model(spec), self.case.query.question + self.follow_up(first)
        before, after = (fill(part, query=question) for part in spec.template.split("{answer}"))
        left, right = model.frame(before, after, spec.length)

        def logits_of(state: Filling, positions: Sequence[int]) -> Inquiry[np.ndarray]:
            ids = (*left, *(model.mask if token is None else token for token in state), *right)
            self.pay(model.tflop(len(ids)))
            return (yield Fill(ids, tuple(len(left) + position for position in positions)))

        return (yield from draw_masked(trajectory, logits_of, model.text, spec.length, spec.per_step))


class RemoteSampler(Sampler):
    def draw(self, trajectory: Trajectory, first: str | None) -> Inquiry[str]:
        async def reserve(worst: Usage) -> None:
            self.case.reserve(Spend(self.model, worst))

        def settle(used: Usage) -> None:
            self.usage += used

        settings = replace(
            self.prompt.settings,
            max_tokens=self.limit,
            temperature=self.options.temperature,
            seed=int(trajectory.random.integers(2**31)),
            top_p=None,
            frequency_penalty=None,
            presence_penalty=None,
            tool_choice="none" if self.prompt.settings.tools else None,
        )
        answer = yield replace(
            self.prompt,
            messages=self.messages(first),
            settings=settings,
            capture=Capture(),
            on_text=None,
            watch=None,
            watch_after=0,
            reserve=reserve,
            settle=settle,
        )
        return unmarked(answer.text).strip()


def _sampled(name: str, turns: int, bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    options, model = bench.policy.options(name), bench.policy.model_of(route)
    can_steer = bench.policy.gives(model, Capability.LOGITS) or options.masked is not None
    if not can_steer and not is_plain(options.steering, False):
        raise SignalError(f"steering needs the logits of '{model}', which it cannot give; set steering.strength to 0")
    nli = shared(serving_nli, options.nli)
    servers: dict[type, Serve] = {PaidPairs: partial(serve, nli)}
    sampler: type[Sampler]
    if options.masked:
        sampler, servers[Fill] = MaskedSampler, masked_model(options.masked).fill
    elif can_steer:
        sampler, servers[Job] = LocalSampler, bench.local(model).engine.run
    else:
        sampler, servers[Prompt] = RemoteSampler, bench.backend(model).generate

    measured = []
    for start in range(0, len(cases), _ROWS_AT_ONCE):
        rows = [sampler(bench, route, case, options) for case in cases[start : start + _ROWS_AT_ONCE]]
        tasks = []
        for one in rows:
            drawing = sample(
                one.draw,
                one.question,
                options,
                one.prompt.seed,
                turns=turns,
                can_steer=can_steer,
                draw_all=one.together(),
            )
            tasks.append(one.run(drawing, {Judge: one.judge}))
        for one, found in zip(rows, in_lockstep(tasks, servers), strict=True):
            work = one.shared_work | {f"{name}:{route}": Spend(model, one.usage, one.tflop)}
            evidence = SampledPairs(**vars(found)) if turns == 2 and isinstance(found, Samples) else found
            measured.append(Measured(evidence, work, _warnings(name, found)))
    return measured


def _warnings(name: str, found: Samples | KenrouteError) -> tuple[str, ...]:
    if isinstance(found, KenrouteError):
        return ()
    size = effective_size(found)
    if size >= _LEAST_EFFECTIVE * len(found.texts):
        return ()
    return (f"{name} rests on {size:.1f} effective samples of {len(found.texts)}; lower steering.max_strength",)


samples = partial(_sampled, "semantic_entropy", 1)
sampled_pairs = partial(_sampled, "mutual_information", 2)
