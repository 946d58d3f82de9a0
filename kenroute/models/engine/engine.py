"""A loaded model: reads prompts and decodes answers for all callers, in shared batches."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np
from llguidance import LLTokenizer

from kenroute.calls import Call
from kenroute.concurrency import in_thread
from kenroute.errors import SignalError
from kenroute.messages.queries import Message, Settings, Turns, leading_system
from kenroute.models.backend import Capture, Generation, Prompt
from kenroute.models.chat.chat_format import ChatFormat, Ids
from kenroute.models.chat.tools import Constraint, grammar_for
from kenroute.models.engine.decoding import MAX_STATES, Decoding, Trace, stride
from kenroute.models.engine.reading import Text, read, remember
from kenroute.models.engine.runner import Runner, Span
from kenroute.models.engine.scheduler import Job, Scheduler, Steps

T = TypeVar("T")
_PREFIXES = 16


class Forced(NamedTuple):
    """An answer that was read, and not decoded."""

    logprobs: np.ndarray
    evidence: dict[type, object]  # by `Capture.readers`
    computed: int  # tokens


class Engine:
    def __init__(self, name: str, chat: ChatFormat, runner: Runner, ends: frozenset[int], parameters: int) -> None:
        """`ends` are the tokens that end an answer."""
        self.name, self.chat, self.runner, self.lens = name, chat, runner, runner.lens
        self.ends, self.parameters = ends, parameters
        self._scheduler = Scheduler(name, runner)
        self.run, self.spare_rows = self._scheduler.run, self._scheduler.spare_rows
        self._prefixes: OrderedDict[Ids, Future[Text]] = OrderedDict()
        self.held: WeakSet[Text] = WeakSet()
        self._lock = threading.Lock()

    def job(self, steps: Steps[T], call: Call, tokens: int, captured: int = 0) -> Job[T]:
        """`tokens` is the most that it will cache, and `captured` the most positions whose states it will keep."""
        state_bytes = 4 * (self.lens.depth + 2) * self.lens.hidden
        return Job(steps, call, tokens * self.runner.cache_bytes + min(captured, MAX_STATES) * state_bytes)

    def reading(self, texts: Sequence[Text], call: Call, finish: Callable[[], T], captured: int = 0) -> Job[T]:
        """The job that reads these texts. Its outcome is `finish()`, which runs on the compute thread."""
        wants_attention = any(span.reads == "attention" for text in texts for span in text.spans)
        if wants_attention and not self.runner.gives_attention:
            raise SignalError(f"attention weights come from the tuned engine, which {self.name} does not run on")

        def steps() -> Steps[T]:
            yield from read(self.runner, texts)
            return finish()

        return self.job(steps(), call, sum(len(text.ids) for text in texts), captured)

    async def answer(self, ids: Ids, prompt: Prompt) -> Generation:
        fixed, settings, constraint = prompt.fixed, prompt.settings, None
        if settings.has_form:
            constraint = await in_thread(self._constraint, settings)
            # An agent sends the same long opening on every turn.
            fixed = (*leading_system(prompt.messages), Message("user", "?"))
            prefix = await in_thread(self._prefix, fixed, settings)  # it tokenises the caller's text
        else:
            prefix = self._prefix(fixed, settings)
        if prefix and not prefix.done():
            await asyncio.wrap_future(prefix)
        decoding = Decoding(self, ids, prefix.result() if prefix else None, prompt, constraint)
        sizes = (len(ids) + decoding.limit, decoding.limit if prompt.capture.states else 0)
        pause_at = prompt.watch_after if prompt.watch else None
        answer = await self._scheduler.arun(self.job(decoding.steps(pause_at), prompt.call, *sizes))
        # Between the two jobs the row holds no place, since the watcher may need this engine.
        if prompt.watch and answer.finish_reason == "stopped" and await prompt.watch(answer):
            decoding.stop_capturing()
            answer = await self._scheduler.arun(self.job(decoding.steps(), prompt.call, *sizes), first=True)
        return answer

    def _constraint(self, settings: Settings) -> Constraint | None:
        grammar = grammar_for(settings, self.chat.tag_tokens)
        return Constraint(self._grammar_tokenizer, grammar) if grammar else None

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return self.chat.grammar_tokenizer(self.lens.vocabulary, self.ends)

    def prefix(self, fixed: Turns) -> Text | None:
        """The cache of a fixed prompt, computed once. Not for use inside a job."""
        prefix = self._prefix(fixed)
        return prefix.result() if prefix else None

    def _prefix(self, fixed: Turns, settings: Settings | None = None) -> Future[Text] | None:
        if not fixed or not self.runner.can_branch:
            return None
        ids = self.chat.fit(fixed, settings=settings)
        with self._lock:
            prefix = self._prefixes.pop(ids, None)
            if prefix is None or (prefix.done() and prefix.exception()):
                text = Text(ids)
                job = self.reading([text], Call(), lambda: text)
                self._scheduler.submit([job])
                prefix = job.outcome
            self._prefixes[ids] = prefix
            # The newest stays, however long it is.
            while len(self._prefixes) > (1 if self._is_too_much(self._prefixes) else _PREFIXES):
                self._prefixes.popitem(last=False)
            return prefix

    def _is_too_much(self, kept: Iterable[Ids]) -> bool:
        return sum(map(len, kept)) * self.runner.cache_bytes > self.runner.memory / 2

    def hold(self, text: Text) -> Text | None:
        """Keep a text's cache for later, unless too much is kept already; it is then read again. In a job."""
        remember(self.runner, text.ids, text.cache, text.reused)
        if self._is_too_much(held.ids for held in self.held):
            return None
        self.held.add(text)
        return text

    def force(self, ids: Ids, prefix: Text | None, tokens: Ids, capture: Capture, call: Call) -> Job[Forced]:
        """What decoding would have captured had it chosen these tokens, from one pass."""
        text, count = Text(ids + tokens, prefix), len(tokens)
        scores = text.scoring(len(ids), len(text.ids), capture.top_k)
        text.ids = text.ids[:-1]  # the last token predicts nothing that is wanted
        captured = count if capture.states else 0

        def thinned(states: np.ndarray, first: int) -> np.ndarray:
            steps = first - scores.start + np.arange(len(states))
            return states[(steps % stride(count) == 0) | (steps == count - 1)]

        states = text.watch(Span(scores.start, scores.start + captured, reduce=thinned))

        def finish() -> Forced:
            table = scores.value.reshape(count, -1)
            trace = Trace(self.lens, self.chat, ids, tokens, table[:, 0], table[:, 1:], states.value)
            evidence = {kind: reader(trace) for kind, reader in capture.readers.items()}
            return Forced(table[:, 0], evidence, len(text.ids) - text.reused)

        return self.reading([text], call, finish, captured)
