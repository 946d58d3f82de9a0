"""A loaded local model: reads prompts, decodes answers, and captures what signals ask for on the way."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from kenroute.errors import KenrouteError, SignalError
from kenroute.models.backend import Capture, Generation, Prompt
from kenroute.models.engine.chat_format import ChatFormat, Ids
from kenroute.models.engine.decoding import Pick, TextSoFar, sampler
from kenroute.models.engine.lens import Lens, agrees
from kenroute.models.engine.packed import PackedRunner, obstacle
from kenroute.models.engine.reading import Prefix, Readout, Tap, Text, read
from kenroute.models.engine.runner import Piece, PlainRunner, Span
from kenroute.models.engine.scheduler import Job, Scheduler, Steps
from kenroute.models.runtime.kernels import replace_linears
from kenroute.models.runtime.weights import device_of, free_memory, load_weights
from kenroute.models.specs import LocalSpec
from kenroute.queries import Call, Message
from kenroute.records import Usage

T = TypeVar("T")
log = logging.getLogger("kenroute")
_PREFIXES = 16


@dataclass(frozen=True)
class Trace:
    """An answer's steps. Row t is what predicted token t."""

    lens: Lens
    tokens: tuple[int, ...]
    logprobs: np.ndarray  # [steps]
    top_logits: np.ndarray  # [steps, k], raw and falling
    states: Tensor  # [steps, depth + 2, hidden], numbered as in `Lens`; empty unless captured


@dataclass(eq=False)
class Resume:
    """A prompt that the gate has read, kept for the answer to continue from."""

    engine: "Engine"
    readout: Readout
    states: Tensor = field(repr=False)  # at its last position


class Engine:
    def __init__(self, spec: LocalSpec, folder: Path, chat: ChatFormat, *, pack_weights: bool = True) -> None:
        self.name, self.chat = spec.hf, chat
        model = load_weights(spec, folder)
        self.parameters: int = model.num_parameters()
        probe = chat.encode((Message("user", "Is this the way?"),))[-8:]
        with torch.inference_mode():
            self.lens = Lens(spec.hf, model, torch.tensor([probe], device=model.device))
            self.runner = _choose_runner(spec, model, self.lens, probe)
        int8 = spec.quantize == "int8" and device_of(spec) == "cpu"
        if int8 or (pack_weights and self.runner.can_branch):
            replace_linears(model, model.get_output_embeddings(), int8=int8)
        self.ends = _end_tokens(model, chat)

        config, width = chat.config, model.dtype.itemsize
        heads = getattr(config, "num_attention_heads", 1)
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
        self._state_bytes = (self.lens.depth + 2) * config.hidden_size * width
        self._cache_bytes = int(2 * self.lens.depth * config.hidden_size * shared * width)  # per token
        self._memory = free_memory(device_of(spec)) // 4
        self._scheduler = Scheduler(spec.hf, self.runner, device_of(spec), self._memory)
        self._prefixes: OrderedDict[Ids, Prefix] = OrderedDict()
        self._held: WeakSet[Resume] = WeakSet()
        self._lock = threading.Lock()

    def job(self, steps: Steps[T], call: Call, tokens: int, captured: int = 0) -> Job[T]:
        """`tokens` is the most that it will cache, and `captured` the most positions whose states it will keep."""
        return Job(steps, call, tokens * self._cache_bytes + captured * self._state_bytes)

    def run(self, jobs: Sequence[Job[T] | KenrouteError]) -> list[T | KenrouteError]:
        """Run jobs to their ends, in batches shared with every other caller. An error keeps its place."""
        sound: list[Job[T]] = [job for job in jobs if isinstance(job, Job)]
        outcomes = iter(self._scheduler.run(sound))
        return [next(outcomes) if isinstance(job, Job) else job for job in jobs]

    def prefix(self, fixed: tuple[Message, ...]) -> Prefix | None:
        """The cache of a fixed prompt, computed once. Not for use inside a job."""
        if not fixed or not self.runner.can_branch:
            return None
        ids = self.chat.fit(fixed)
        with self._lock:
            if ids not in self._prefixes:
                (readouts,) = self.run([self.job(read(self.runner, [Text(ids)]), Call(), len(ids))])
                if isinstance(readouts, KenrouteError):
                    raise readouts
                self._prefixes[ids] = Prefix(ids, readouts[0].trail)
                if len(self._prefixes) > _PREFIXES:
                    self._prefixes.popitem(last=False)
            self._prefixes.move_to_end(ids)
            return self._prefixes[ids]

    def read(self, texts: Sequence[Text]) -> Steps[list[Readout]]:
        if not self.runner.can_branch and any(tap.span.attention for text in texts for tap in text.taps):
            raise SignalError(f"attention weights come from the tuned engine, which {self.name} does not run on")
        return (yield from read(self.runner, texts))

    def hold(self, readout: Readout, states: Tensor) -> Resume | None:
        """Keep a prompt's cache for its answer, unless too much is kept already; it is then read again. In a job."""
        if sum(len(held.readout.ids) for held in self._held) * self._cache_bytes > self._memory / 2:
            return None
        self._held.add(resume := Resume(self, readout, states))
        return resume

    def decode(self, ids: Ids, prefix: Prefix | None, prompt: Prompt, pick: Pick | None = None) -> Steps[Generation]:
        capture, resume = prompt.capture, prompt.resume
        if isinstance(resume, Resume) and resume.engine is self and resume.readout.ids == ids:
            start, states = resume.readout, [resume.states] * capture.states
            trail = start.trail.fork(len(ids)) if self.runner.can_branch else start.trail
            if not self.runner.can_branch:
                start.ids = ()  # a plain cache can be continued only once
        else:
            taps = [Tap(Span(len(ids) - 1, len(ids)))] * capture.states
            (start,) = yield from self.read([Text(ids, prefix, taps=taps, wants_logits=True)])
            trail, states = start.trail, [parts[0] for parts in start.tapped]

        pick = pick or sampler(prompt.settings, prompt.seed)
        limit = min(prompt.settings.max_tokens or self.chat.context, self.chat.context - len(ids))
        text = TextSoFar(prompt.settings.stop, prompt.on_text)
        logits = start.logits
        tokens: list[int] = []
        logprobs, top_logits = [], []
        while True:
            tokens.append(pick(logits, tokens))
            if capture.logprobs:
                logprobs.append(float(logits[tokens[-1]] - logits.logsumexp(0)))
            if capture.top_k:
                top_logits.append(logits.topk(capture.top_k).values.numpy())
            ended = tokens[-1] in self.ends
            last = ended or len(tokens) >= limit
            if last or text.watching:
                # A word's token often carries the space before it, which an answer has no use for.
                text.update(self.chat.decode(tokens[:-1] if ended else tokens).removeprefix(" "), last=last)
            if last or text.stopped:
                break
            piece = Piece(trail, tokens[-1:], [Span(trail.length, trail.length + 1)] * capture.states, True)
            yield [piece]
            logits = piece.logits
            states += piece.kept

        trace = Trace(self.lens, tuple(tokens), np.array(logprobs), np.array(top_logits), _joined(states))
        return Generation(
            text=text.text,
            finish_reason="stop" if ended or text.stopped else "length",
            usage=Usage(len(ids), len(tokens)),
            logprobs=trace.logprobs if capture.logprobs else None,
            evidence={kind: reader(trace) for kind, reader in capture.readers.items()},
            tokens=trace.tokens,
            cached_tokens=start.reused,
        )

    def force(self, ids: Ids, prefix: Prefix | None, tokens: Ids, capture: Capture) -> Steps[Generation]:
        """What `decode` would have captured had it chosen these tokens, from one pass."""
        first, depth = len(ids) - 1, self.lens.depth

        def score(kept: Tensor, start: int) -> tuple[Tensor, Tensor]:
            return self.lens.score(kept[:, 0], tokens[start - first : start - first + len(kept)], capture.top_k)

        taps = [Tap(Span(first, first + len(tokens), (depth,)), score)]
        taps += [Tap(Span(first, first + len(tokens)))] * capture.states
        (readout,) = yield from self.read([Text(ids + tokens[:-1], prefix, taps=taps)])
        logprobs, top_logits = (torch.cat(parts).cpu().numpy() for parts in zip(*readout.tapped[0], strict=True))
        trace = Trace(self.lens, tokens, logprobs, top_logits, _joined(readout.tapped[1] if capture.states else []))
        return Generation(
            text=self.chat.decode(tokens),
            finish_reason="stop" if tokens[-1] in self.ends else "length",
            usage=Usage(len(readout.ids), 0),
            logprobs=logprobs,
            evidence={kind: reader(trace) for kind, reader in capture.readers.items()},
            tokens=tokens,
            cached_tokens=readout.reused,
        )


def _joined(states: list[Tensor]) -> Tensor:
    return torch.cat(states) if states else torch.empty(0)


def _end_tokens(model: Any, chat: ChatFormat) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token for token in (*listed, chat.tokenizer.eos_token_id) if token is not None)


def _choose_runner(spec: LocalSpec, model: Any, lens: Lens, probe: Ids) -> PlainRunner:
    """The packed runner, if a trunk and a branch in one call give what separate plain passes give."""
    plain = PlainRunner(model, lens)
    if spec.engine == "plain":
        return plain
    reason = obstacle(model)
    if reason is None:
        packed = PackedRunner(model, lens)
        texts = [Text(probe), Text(probe[:2] + probe[::-1], branch=True, wants_logits=True)]
        expected = model(torch.tensor([texts[1].ids], device=model.device), use_cache=False).logits[0, -1]
        try:
            for pieces in read(packed, texts):
                packed.run(pieces)
                found = pieces[-1].logits
            if agrees(found, expected.to("cpu", model.dtype)):
                return packed
            reason = "its branches differ from separate passes"
        except Exception as error:  # whatever an unforeseen architecture makes of a packed row
            reason = str(error)
    log.warning("%s runs on the plain engine, one row at a time, because %s", spec.hf, reason)
    return plain
