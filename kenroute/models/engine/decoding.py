"""One answer, token by token, with what its signals ask for captured on the way."""

from dataclasses import dataclass, field

import numpy as np

from kenroute.models.backend import Generation, Prompt
from kenroute.models.chat.chat_format import ChatFormat, Ids
from kenroute.models.chat.stops import StopText
from kenroute.models.engine.lens import Lens, largest, log_softmax
from kenroute.models.engine.reading import Hook, Prefix, Readout, Text, read
from kenroute.models.engine.runner import Chunk, Runner, Span
from kenroute.models.engine.sampling import sample
from kenroute.models.engine.scheduler import Steps
from kenroute.records import Usage


@dataclass(frozen=True)
class Trace:
    """An answer's steps. Row t is what predicted token t."""

    lens: Lens
    tokens: tuple[int, ...]
    logprobs: np.ndarray  # [steps]
    top_logits: np.ndarray  # [steps, k], raw and falling
    states: np.ndarray  # [steps, depth + 2, hidden], numbered as in `Lens`; empty unless captured


@dataclass(eq=False)
class Resume:
    """A prompt that the gate has read, kept for the answer to continue from."""

    runner: Runner
    readout: Readout
    states: np.ndarray = field(repr=False)  # at its last position


class Decoding:
    """It keeps its cache between jobs, so it can pause and leave its place in the batch to others."""

    def __init__(
        self, runner: Runner, chat: ChatFormat, ends: frozenset[int], ids: Ids, prefix: Prefix | None, prompt: Prompt
    ) -> None:
        self._runner, self._chat, self._ends = runner, chat, ends
        self._ids, self._prefix, self._prompt = ids, prefix, prompt
        self.limit = min(prompt.settings.max_tokens or chat.context, chat.context - len(ids))
        self._random = np.random.default_rng(prompt.seed % 2**63)  # its own, so that its batch changes nothing
        self._detokenize = chat.detokenizer()
        self._text = StopText(prompt.settings.stop, prompt.on_text)
        self._decoded = 0  # characters
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._top_logits: list[np.ndarray] = []
        self._states: list[np.ndarray] = []

    def steps(self, pause_at: int | None = None) -> Steps[Generation]:
        """Decode to the end, or to `pause_at` tokens. A paused answer is "stopped", and goes on when called again."""
        while True:
            logits = yield from (self._read_last_token() if self._tokens else self._read_prompt())
            finish_reason = self._choose(logits)
            if finish_reason or len(self._tokens) == pause_at:
                return self._generation(finish_reason or "stopped")

    def _read_prompt(self) -> Steps[np.ndarray]:
        ids, resume = self._ids, self._prompt.resume
        if isinstance(resume, Resume) and resume.runner is self._runner and resume.readout.ids == ids:
            start, self._states = resume.readout, [resume.states]
            if self._runner.can_branch:
                self._cache = start.cache.fork(len(ids))
            else:
                self._cache, start.ids = start.cache, ()  # a plain cache can be continued only once
        else:
            hooks = [Hook(span) for span in self._spans(len(ids) - 1)]
            (start,) = yield from read(self._runner, [Text(ids, self._prefix, hooks=hooks, wants_logits=True)])
            self._cache, self._states = start.cache, [parts[0] for parts in start.hooked]
        self._reused = start.reused
        return start.logits

    def _read_last_token(self) -> Steps[np.ndarray]:
        chunk = Chunk(self._cache, self._tokens[-1:], self._spans(self._cache.length), wants_logits=True)
        yield [chunk]
        self._states += chunk.kept
        return chunk.logits

    def _spans(self, position: int) -> list[Span]:
        return [Span(position, position + 1)] if self._prompt.capture.states else []

    def _choose(self, logits: np.ndarray) -> str | None:
        """Add a token. Returns the finish reason, if it is the last."""
        capture = self._prompt.capture
        token = sample(logits, self._tokens, self._prompt.settings, self._random)
        self._tokens.append(token)
        if capture.logprobs:
            self._logprobs.append(float(log_softmax(logits)[token]))
        if capture.top_k:
            self._top_logits.append(largest(logits, capture.top_k))

        ended = token in self._ends
        last = ended or len(self._tokens) >= self.limit
        if last:  # with the half of a character that the detokenizer may hold
            more = self._chat.decode(self._tokens[:-1] if ended else self._tokens)[self._decoded :]
        else:
            more = self._detokenize(token)
        # A word's token often carries the space before it, which an answer has no use for.
        self._text.add(more if self._decoded else more.removeprefix(" "), last=last)
        self._decoded += len(more)
        if ended or self._text.stopped:
            return "stop"
        return "length" if last else None

    def _generation(self, finish_reason: str) -> Generation:
        capture = self._prompt.capture
        states = np.concatenate(self._states) if capture.states else np.empty(0)
        logprobs, top_logits = np.array(self._logprobs), np.array(self._top_logits)
        trace = Trace(self._runner.lens, tuple(self._tokens), logprobs, top_logits, states)
        return Generation(
            text=self._text.text,
            finish_reason=finish_reason,
            usage=Usage(len(self._ids), len(self._tokens)),
            logprobs=logprobs if capture.logprobs else None,
            evidence={kind: reader(trace) for kind, reader in capture.readers.items()},
            tokens=trace.tokens,
            cached_tokens=self._reused,
        )
