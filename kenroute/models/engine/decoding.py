"""One answer, token by token, with what its signals ask for captured on the way."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from kenroute.messages.queries import Settings
from kenroute.models.backend import Capture, Generation, Prompt
from kenroute.models.chat.chat_format import ChatFormat, Ids
from kenroute.models.chat.reply import ReplyText
from kenroute.models.chat.tools import Constraint
from kenroute.models.engine.guessing import Guesser
from kenroute.models.engine.reading import Text, read, remember
from kenroute.models.engine.runner import Chunk, Lens, Span, largest, log_softmax
from kenroute.models.engine.scheduler import Steps
from kenroute.records import Usage

if TYPE_CHECKING:
    from kenroute.models.engine.engine import Engine

MAX_STATES = 512  # the steps of one answer whose hidden states are kept


def stride(steps: int) -> int:
    """A long answer keeps the states of every 2nd, 4th... step and of its last, so that their memory stays flat."""
    return 1 << ((steps - 1) // MAX_STATES).bit_length()


@dataclass(frozen=True)
class Trace:
    """An answer's steps. Row t is what predicted token t."""

    lens: Lens
    chat: ChatFormat
    prompt: Ids
    tokens: Sequence[int]
    logprobs: np.ndarray  # [steps], or empty
    top_logits: np.ndarray  # [steps, k], raw and falling
    states: np.ndarray  # [steps, depth + 2, hidden], numbered as in `Lens` and thinned by `stride`; or empty


class _Position(NamedTuple):
    """What the model gave after one token."""

    logits: np.ndarray
    states: np.ndarray | None  # [1, depth + 2, hidden]
    guess: int | None = None  # the token that was read next. The later positions count only if it is chosen


class Decoding:
    """It keeps its cache between jobs, so it can pause and leave its place in the batch to others."""

    def __init__(
        self, engine: "Engine", ids: Ids, prefix: Text | None, prompt: Prompt, constraint: Constraint | None
    ) -> None:
        self._engine, self._runner, chat = engine, engine.runner, engine.chat
        self._ids, self._prefix, self._prompt = ids, prefix, prompt
        self._capture, self._constraint = prompt.capture, constraint
        self.limit = min(prompt.settings.max_tokens or chat.context, chat.context - len(ids))
        self._random = np.random.default_rng(prompt.seed % 2**63)  # its own, so that its batch changes nothing
        self._detokenize = chat.detokenizer()
        self._reply = ReplyText(prompt.settings, "\n".join(message.text for message in prompt.messages), prompt.on_text)
        if not constraint:
            self._reply.add(chat.open_mark)
        self._decoded = 0  # characters
        self._tokens: list[int] = []
        self._guesser = Guesser(ids, self.limit + 1)
        self._cache, self._reused = self._runner.new_cache(), 0
        self._ahead: deque[_Position] = deque()
        self._thought = 0  # the tokens before the answer began, which no signal reads
        self._logprobs: list[float] = []
        self._top_logits: list[np.ndarray] = []
        self._states: dict[int, np.ndarray] = {}  # by step of the answer

    def steps(self, pause_at: int | None = None) -> Steps[Generation]:
        """Decode to the end, or to `pause_at` tokens. A paused answer is "stopped", and goes on when called again."""
        paused = False
        try:
            while not paused:
                if not self._ahead:
                    yield from self._read_last_token() if self._tokens else self._read_prompt()
                if finish_reason := self._choose(*self._ahead.popleft()):
                    ids = (*self._ids, *self._tokens)[: self._cache.length]
                    remember(self._runner, ids, self._cache, self._reused)
                    return self._generation(finish_reason)
                is_text = self._reply.has_begun and not self._reply.is_calling  # a call is judged whole
                paused = is_text and len(self._tokens) - self._thought == pause_at
            return self._generation("stopped")
        finally:
            if not paused:  # its caller may hold this object for a while yet, as in a traceback
                self._cache = self._runner.new_cache()

    def stop_capturing(self) -> None:
        self._capture, self._states = Capture(logprobs=self._capture.logprobs), {}

    def _read_prompt(self) -> Steps[None]:
        ids, text = self._ids, cast(Text, self._prompt.resume)  # its last span has the states of its last position
        if text not in self._engine.held or text.ids != ids:
            text = Text(ids, self._prefix, self._spans(len(ids) - 1, 1), wants_logits=True)
            yield from read(self._runner, [text])
            self._cache = text.cache
        elif self._runner.can_branch:
            self._cache = text.cache.fork(len(ids))
        else:
            self._cache, text.ids = text.cache, ()  # a plain cache can be continued only once
        self._reused = text.reused
        self._ahead.append(_Position(text.logits, text.spans[-1].parts[0] if self._capture.states else None))

    def _read_last_token(self) -> Steps[None]:
        spare = min(self._engine.spare_rows(), self.limit - len(self._tokens) - 1)
        guesses = self._guesser.guess(spare) if spare > 0 else []
        start, count = self._cache.length, 1 + len(guesses)
        states = self._spans(start, count)
        scores = [Span(start, start + count, reads="logits")] if guesses else []
        chunk = Chunk(self._cache, [self._tokens[-1], *guesses], states + scores, wants_logits=not guesses)
        yield [chunk]
        found = states[0].value if states else None
        for row, logits in enumerate(scores[0].value if guesses else [chunk.logits]):
            kept = None if found is None else found[row : row + 1].copy()
            self._ahead.append(_Position(logits, kept, guesses[row] if row < len(guesses) else None))

    def _spans(self, start: int, count: int) -> list[Span]:
        return [Span(start, start + count)] if self._capture.states else []

    def _choose(self, logits: np.ndarray, states: np.ndarray | None, guess: int | None) -> str | None:
        """Add a token. Returns the finish reason, if it is the last."""
        allowed = self._constraint.masked(logits) if self._constraint else logits
        token = sample(allowed, self._tokens, self._prompt.settings, self._random)
        if guess is not None and guess != token:
            self._ahead.clear()
            self._cache.cut(len(self._ids) + len(self._tokens))
        self._tokens.append(token)
        self._guesser.add(token)
        if self._constraint:
            self._constraint.accept(token)

        ended = token in self._engine.ends
        last = ended or len(self._tokens) >= self.limit
        if last:  # with the half of a character that the detokenizer may hold
            more = self._engine.chat.decode(self._tokens[:-1] if ended else self._tokens)[self._decoded :]
        else:
            more = self._detokenize(token)
        self._decoded += len(more)
        was_thinking = not self._reply.has_begun
        self._reply.add(more, last=last)
        if was_thinking and self._reply.has_begun and self._reply.thinking:
            self._thought = len(self._tokens) - 1
            self._logprobs, self._top_logits, self._states = [], [], {}
        self._keep(logits, states, token)
        if ended or self._reply.met_stop:
            return "stop"
        return "length" if last else None

    def _keep(self, logits: np.ndarray, states: np.ndarray | None, token: int) -> None:
        if self._capture.logprobs:
            self._logprobs.append(float(log_softmax(logits)[token]))
        if self._capture.top_k:
            self._top_logits.append(largest(logits, self._capture.top_k))
        if self._capture.states and states is not None:
            steps = len(self._tokens) - self._thought
            every = stride(steps)
            self._states = {step: kept for step, kept in self._states.items() if step % every == 0}
            self._states[steps - 1] = states

    def _generation(self, finish_reason: str) -> Generation:
        capture, calls = self._capture, self._reply.calls()
        states = np.concatenate([*self._states.values()]) if capture.states else np.empty(0)
        tokens, logprobs = self._tokens[self._thought :], np.array(self._logprobs)
        trace = Trace(
            self._runner.lens, self._engine.chat, self._ids, tokens, logprobs, np.array(self._top_logits), states
        )
        return Generation(
            text=self._reply.text,
            thinking=self._reply.thinking,
            tool_calls=calls,
            finish_reason="tool_calls" if calls and finish_reason == "stop" else finish_reason,
            usage=Usage(len(self._ids), len(self._tokens), reasoning_tokens=self._thought),
            logprobs=logprobs if capture.logprobs else None,
            evidence={kind: reader(trace) for kind, reader in capture.readers.items()},
            tokens=tuple(self._tokens),
            cached_tokens=self._reused,
        )


def sample(logits: np.ndarray, so_far: Sequence[int], settings: Settings, random: np.random.Generator) -> int:
    if so_far and (settings.frequency_penalty or settings.presence_penalty):
        counts = np.bincount(so_far, minlength=len(logits))
        logits = logits - (settings.frequency_penalty or 0) * counts - (settings.presence_penalty or 0) * (counts > 0)
    if not settings.temperature:
        return int(logits.argmax())
    p = np.exp(log_softmax((logits - logits.max()).astype(np.float64) / settings.temperature))
    if settings.top_p is not None and settings.top_p < 1:
        order = np.argsort(-p)
        mass_before = p[order].cumsum()[:-1]
        p[order[1:][mass_before >= settings.top_p]] = 0
    return int(random.choice(len(p), p=p / p.sum()))
