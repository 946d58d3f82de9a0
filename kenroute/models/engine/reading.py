"""Reading prompts without decoding: a trunk and its branches, in one forward call where they fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kenroute.models.chat.chat_format import Ids, common_length
from kenroute.models.engine.conversations import SHORTEST, Known
from kenroute.models.engine.runner import Chunk, KVCache, Runner, Span, largest, log_softmax
from kenroute.models.engine.scheduler import LONG_TOKENS, Steps


@dataclass(eq=False, repr=False)
class Text:
    """A sequence to read. Reading fills its spans and its last three fields, and others can then continue from it."""

    ids: Ids
    prefix: "Text | None" = None  # read before it or with it; it continues from there as far as the two agree
    spans: list[Span] = field(default_factory=list)
    wants_logits: bool = False
    cache: KVCache = field(init=False)
    reused: int = field(init=False)  # tokens from `prefix`. Earlier conversations do not count, so that costs repeat
    logits: np.ndarray = field(init=False)  # after the last token, if wanted

    def watch(self, span: Span) -> Span:
        self.spans.append(span)
        return span

    def last(self, count: int, *how: Any) -> Span:
        """The states of its last positions. `how` is a span's `layers` and `reduce`."""
        return self.watch(Span(max(len(self.ids) - count, 0), len(self.ids), *how))

    def scoring(self, start: int, stop: int, top_k: int = 0) -> Span:
        """The log-probability of each of ids[start:stop]. With `top_k`, each is followed by the largest raw logits."""
        ids = self.ids

        def score(logits: np.ndarray, first: int) -> np.ndarray:
            rows = np.arange(len(logits))
            logprobs = log_softmax(logits)[rows, ids[first + 1 : first + 1 + len(rows)]]
            return np.column_stack([logprobs, largest(logits, top_k)]) if top_k else logprobs

        return self.watch(Span(start - 1, stop - 1, reduce=score, reads="logits"))


def _chunk_size(runner: Runner, start: int) -> int:
    """Others wait for a call, and on a CPU a token takes longer the more tokens it attends to."""
    if runner.lane != "cpu" or start < 2 * LONG_TOKENS:
        return runner.step_tokens
    return min(runner.step_tokens, max(64, LONG_TOKENS**2 // (2 * start)))


def _start(runner: Runner, text: Text) -> KVCache:
    """A cache with as much of the text as has been computed before, up to the first position that is looked into."""
    most, text.reused = min([len(text.ids) - 1, *(span.start for span in text.spans)]), 0
    if text.prefix and runner.can_branch:
        text.reused = min(common_length(text.prefix.ids, text.ids), most)
    common, earlier = runner.conversations.nearest(text.ids[:most])
    if earlier and common >= text.reused + SHORTEST:
        return earlier.fork(common)
    return text.prefix.cache.fork(text.reused) if text.prefix and text.reused else runner.new_cache()


def remember(runner: Runner, ids: Ids, cache: KVCache, fixed: int) -> None:
    """Keep a conversation for its next turn. Its first `fixed` tokens are cached anyway."""
    if runner.can_branch and len(ids) >= fixed + SHORTEST:
        runner.conversations.keep(Known(ids, cache), runner.cache_bytes)


def read(runner: Runner, texts: Sequence[Text]) -> Steps[None]:
    pending: list[Chunk] = []
    ends: dict[Text, Chunk] = {}
    for text in texts:
        length = len(text.ids)
        cache = _start(runner, text)
        text.cache, text.prefix = cache, None
        while cache.length < length:
            size = length if runner.reads_whole else _chunk_size(runner, cache.length)
            if sum(len(chunk.tokens) for chunk in pending) >= min(size, runner.step_tokens):
                yield pending
                pending = []
            stop = cache.length + size
            ends[text] = Chunk(cache, text.ids[cache.length : stop], text.spans, text.wants_logits and stop >= length)
            pending.append(ends[text])
    yield pending
    for text, chunk in ends.items():
        if text.wants_logits:
            text.logits = chunk.logits.copy()  # a view would pin the whole batch
