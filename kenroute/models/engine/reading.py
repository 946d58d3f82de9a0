"""Reading prompts without decoding: a trunk and its branches, in one forward call where they fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kenroute.models.chat.chat_format import Ids, common_length
from kenroute.models.engine.lens import largest, log_softmax
from kenroute.models.engine.runner import Chunk, KVCache, Runner, Span
from kenroute.models.engine.scheduler import STEP_TOKENS, Steps


@dataclass(frozen=True)
class Hook:
    """A span, and what to make of it. A long span comes in parts, so that memory stays bounded."""

    span: Span
    reduce: Callable[[np.ndarray, int], Any] = lambda kept, start: kept  # (a part, its first position)


def scoring(ids: Ids, start: int, stop: int, top_k: int = 0) -> Span:
    """Yields [stop - start, 1 + top_k]: the log-probability of each of ids[start:stop], then the largest raw logits."""

    def score(logits: np.ndarray, first: int) -> np.ndarray:
        logprobs = log_softmax(logits)[np.arange(len(logits)), ids[first + 1 : first + 1 + len(logits)]][:, None]
        return np.hstack([logprobs, largest(logits, top_k)]) if top_k else logprobs

    return Span(start - 1, stop - 1, logits=score)


@dataclass(frozen=True)
class Prefix:
    ids: Ids
    cache: KVCache


@dataclass(frozen=True)
class Text:
    """A sequence to read. It continues from `prefix`, or with `branch` from the first text, as far as they agree."""

    ids: Ids
    prefix: Prefix | None = None
    branch: bool = False
    hooks: Sequence[Hook] = ()
    wants_logits: bool = False


@dataclass
class Readout:
    ids: Ids
    cache: KVCache
    reused: int  # tokens that did not have to be computed
    hooked: list[list[Any]]  # by hook, then by part
    logits: np.ndarray = field(init=False)  # after the last token, if wanted


def _chunk_size(runner: Runner, start: int) -> int:
    """Others wait for a call, and on a CPU a token takes longer the more tokens it attends to."""
    if runner.lane != "cpu" or start < 2 * STEP_TOKENS:
        return STEP_TOKENS
    return max(64, STEP_TOKENS**2 // (2 * start))


def read(runner: Runner, texts: Sequence[Text]) -> Steps[list[Readout]]:
    readouts: list[Readout] = []
    pending: list[tuple[Chunk, Text, Readout, list[int]]] = []

    def flush() -> Steps[None]:
        yield [chunk for chunk, *_ in pending]
        for chunk, text, readout, hooks in pending:
            for hook, span, kept in zip(hooks, chunk.spans, chunk.kept, strict=True):
                readout.hooked[hook].append(text.hooks[hook].reduce(kept, span.start))
            if chunk.wants_logits:
                readout.logits = chunk.logits.copy()  # a view would pin the whole batch
        pending.clear()

    for text in texts:
        base = Prefix(readouts[0].ids, readouts[0].cache) if text.branch else text.prefix
        if base and runner.can_branch:
            first_wanted = min([len(text.ids) - 1, *(hook.span.start for hook in text.hooks)])
            cache = base.cache.fork(min(common_length(base.ids, text.ids), first_wanted))
        else:
            cache = runner.new_cache()
        readout = Readout(text.ids, cache, cache.length, [[] for _ in text.hooks])
        readouts.append(readout)
        while (start := cache.length) < len(text.ids):
            size = len(text.ids) if runner.reads_whole else _chunk_size(runner, start)
            if sum(len(chunk.tokens) for chunk, *_ in pending) >= min(size, STEP_TOKENS):
                yield from flush()
            stop = min(start + size, len(text.ids))
            spans = {
                number: replace(hook.span, start=max(hook.span.start, start), stop=min(hook.span.stop, stop))
                for number, hook in enumerate(text.hooks)
                if max(hook.span.start, start) < min(hook.span.stop, stop)
            }
            chunk = Chunk(cache, text.ids[start:stop], [*spans.values()], text.wants_logits and stop == len(text.ids))
            pending.append((chunk, text, readout, [*spans]))
    yield from flush()
    return readouts
