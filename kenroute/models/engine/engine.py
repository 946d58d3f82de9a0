"""A loaded model: reads prompts and decodes answers for all callers, in shared batches."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import takewhile
from typing import TypeVar
from weakref import WeakSet

import numpy as np
from llguidance import LLTokenizer

from kenroute.calls import Call
from kenroute.concurrency import in_thread
from kenroute.errors import KenrouteError, SignalError
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Capture, Generation, Prompt
from kenroute.models.chat.chat_format import ChatFormat, Ids
from kenroute.models.chat.constraints import Constraint, grammar_for
from kenroute.models.engine.decoding import MAX_STATES, Decoding, Resume, Trace, stride
from kenroute.models.engine.reading import Hook, Prefix, Readout, Text, read, scoring
from kenroute.models.engine.runner import Runner, Span
from kenroute.models.engine.scheduler import Job, Scheduler, Steps
from kenroute.records import Usage

T = TypeVar("T")
_PREFIXES = 16


class Engine:
    def __init__(self, name: str, chat: ChatFormat, runner: Runner, ends: frozenset[int], parameters: int) -> None:
        """`ends` are the tokens that end an answer."""
        self.name, self.chat, self.runner, self.lens = name, chat, runner, runner.lens
        self.ends, self.parameters = ends, parameters
        self._scheduler = Scheduler(name, runner)
        self._prefixes: OrderedDict[Ids, Future[Prefix]] = OrderedDict()
        self._held: WeakSet[Resume] = WeakSet()
        self._lock = threading.Lock()

    def job(self, steps: Steps[T], call: Call, tokens: int, captured: int = 0) -> Job[T]:
        """`tokens` is the most that it will cache, and `captured` the most positions whose states it will keep."""
        state_bytes = 4 * (self.lens.depth + 2) * self.lens.hidden
        return Job(steps, call, tokens * self.runner.cache_bytes + min(captured, MAX_STATES) * state_bytes)

    def run(self, jobs: Sequence[Job[T] | KenrouteError]) -> list[T | KenrouteError]:
        """Run jobs to their ends, in batches shared with every other caller. An error keeps its place."""
        sound: list[Job[T]] = [job for job in jobs if isinstance(job, Job)]
        outcomes = iter(self._scheduler.run(sound))
        return [next(outcomes) if isinstance(job, Job) else job for job in jobs]

    async def answer(self, ids: Ids, prompt: Prompt) -> Generation:
        fixed, settings, constraint = prompt.fixed, prompt.settings, None
        if settings.tools or settings.response_format:
            constraint = await in_thread(self._constraint, settings)
            # An agent sends the same long opening on every turn.
            fixed = (*takewhile(lambda message: message.role == "system", prompt.messages), Message("user", "?"))
            prefix = await in_thread(self._prefix, fixed, settings)  # it tokenises the caller's text
        else:
            prefix = self._prefix(fixed, settings)
        if prefix and not prefix.done():
            await asyncio.wrap_future(prefix)
        text = Text(ids, prefix.result() if prefix else None)
        decoding = Decoding(self.runner, self.chat, self.ends, text, prompt, constraint)
        sizes = (len(ids) + decoding.limit, decoding.limit if prompt.capture.states else 0)
        pause_at = prompt.watch_after if prompt.watch else None
        answer = await self._scheduler.arun(self.job(decoding.steps(pause_at), prompt.call, *sizes))
        # Between the two jobs the row holds no place, since the watcher may need this engine.
        if prompt.watch and answer.finish_reason == "stopped" and await prompt.watch(answer):
            if not prompt.capture.past_watch:
                decoding.stop_capturing()
            answer = await self._scheduler.arun(self.job(decoding.steps(), prompt.call, *sizes), first=True)
        return answer

    def _constraint(self, settings: Settings) -> Constraint | None:
        grammar = grammar_for(settings, self.chat.tag_tokens)
        return Constraint(self._grammar_tokenizer, grammar) if grammar else None

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return self.chat.grammar_tokenizer(self.lens.vocabulary, self.ends)

    def prefix(self, fixed: tuple[Message, ...]) -> Prefix | None:
        """The cache of a fixed prompt, computed once. Not for use inside a job."""
        prefix = self._prefix(fixed)
        return prefix.result() if prefix else None

    def _prefix(self, fixed: tuple[Message, ...], settings: Settings | None = None) -> Future[Prefix] | None:
        if not fixed or not self.runner.can_branch:
            return None
        ids = self.chat.fit(fixed, settings=settings)

        def steps() -> Steps[Prefix]:
            (readout,) = yield from read(self.runner, [Text(ids)])
            return Prefix(ids, readout.cache)

        with self._lock:
            prefix = self._prefixes.pop(ids, None)
            if prefix is None or (prefix.done() and prefix.exception()):
                job = self.job(steps(), Call(), len(ids))
                self._scheduler.submit([job])
                prefix = job.outcome
            self._prefixes[ids] = prefix
            while len(self._prefixes) > 1 and self._has_too_many_prefixes():
                self._prefixes.popitem(last=False)
            return prefix

    def _has_too_many_prefixes(self) -> bool:
        size = sum(map(len, self._prefixes)) * self.runner.cache_bytes
        return len(self._prefixes) > _PREFIXES or size > self.runner.memory / 2

    def read(self, texts: Sequence[Text]) -> Steps[list[Readout]]:
        if not self.runner.gives_attention and any(hook.span.attention for text in texts for hook in text.hooks):
            raise SignalError(f"attention weights come from the tuned engine, which {self.name} does not run on")
        return (yield from read(self.runner, texts))

    def hold(self, readout: Readout, states: np.ndarray) -> Resume | None:
        """Keep a prompt's cache for its answer, unless too much is kept already; it is then read again. In a job."""
        if sum(len(held.readout.ids) for held in self._held) * self.runner.cache_bytes > self.runner.memory / 2:
            return None
        resume = Resume(self.runner, readout, states)
        self._held.add(resume)
        return resume

    def force(self, ids: Ids, prefix: Prefix | None, tokens: Ids, capture: Capture) -> Steps[Generation]:
        """What decoding would have captured had it chosen these tokens, from one pass."""
        first = len(ids) - 1

        def thinned(states: np.ndarray, start: int) -> np.ndarray:
            steps = start - first + np.arange(len(states))
            return states[(steps % stride(len(tokens)) == 0) | (steps == len(tokens) - 1)]

        hooks = [Hook(scoring(ids + tokens, len(ids), len(ids + tokens), capture.top_k))]
        if capture.states:
            hooks.append(Hook(Span(first, first + len(tokens)), thinned))
        (readout,) = yield from self.read([Text(ids + tokens[:-1], prefix, hooks=hooks)])
        scores = np.concatenate(readout.hooked[0])
        logprobs, top_logits = scores[:, 0], scores[:, 1:]
        states = np.concatenate(readout.hooked[1]) if capture.states else np.empty(0)
        trace = Trace(self.lens, tokens, logprobs, top_logits, states)
        return Generation(
            text=self.chat.decode(tokens),
            finish_reason="stop" if tokens[-1] in self.ends else "length",
            usage=Usage(len(readout.ids), 0),
            logprobs=logprobs,
            evidence={kind: reader(trace) for kind, reader in capture.readers.items()},
            tokens=tokens,
            cached_tokens=readout.reused,
        )
