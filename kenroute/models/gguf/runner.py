"""The engine's forward calls on llama.cpp, whose cache starts small and grows with the load."""

import sys
import weakref
from collections.abc import Iterator, Sequence
from itertools import groupby

from kenroute.errors import ModelError
from kenroute.models.engine.runner import Chunk, KVCache, Runner, Span, clipped
from kenroute.models.gguf.context import BATCH_TOKENS, BatchRow, Context, Model
from kenroute.models.gguf.file import GgufFile
from kenroute.models.gguf.lens import GgufLens
from kenroute.models.gguf.library import llama
from kenroute.models.loading.memory import free_ram

SHARED_MEMORY = sys.platform == "darwin"  # a Mac's GPU has none of its own
_FIRST_CELLS, _FIRST_SEQUENCES = 1024, 32
_MOST_SEQUENCES = 256  # llama.cpp's limit


class LlamaCache(KVCache):
    """A sequence's tokens. It may lose its place in llama.cpp's cache to others, and is then read again."""

    def __init__(self, parent: "LlamaCache | None" = None, length: int = 0) -> None:
        self.parent, self.length = parent, length
        self.tokens: list[int] = []
        self.sequence: int | None = None

    def fork(self, length: int) -> "LlamaCache":
        return LlamaCache(self, length)


class LlamaRunner(Runner):
    lens: GgufLens
    why_no_states = ""

    def __init__(self, file: GgufFile, model: Model, threads: int, lane: str) -> None:
        self._model, self._threads, self.lane = model, threads, lane
        pointer = model.pointer
        self.lens = GgufLens(file, llama.llama_model_n_layer(pointer))
        self._most_cells = fixed_context(file)
        # A recurrent state cannot be cut back to an earlier token.
        is_recurrent = llama.llama_model_is_recurrent(pointer) or llama.llama_model_is_hybrid(pointer)
        self.can_branch = not (is_recurrent or self._most_cells)
        heads = max(1, llama.llama_model_n_head(pointer))
        width = file.setting("attention.key_length") or self.lens.hidden // heads
        self.cache_bytes = 2 * 2 * self.lens.depth * max(1, llama.llama_model_n_head_kv(pointer)) * width  # float16
        self.memory = free_ram() // 4
        # Each recurrent sequence has a large state of its own.
        self._context = Context(model, threads, _FIRST_CELLS, _FIRST_SEQUENCES if self.can_branch else 8)
        self._owners: dict[int, weakref.ref[LlamaCache]] = {}  # by sequence, the longest unused first

    def new_cache(self) -> LlamaCache:
        return LlamaCache()

    def run(self, chunks: Sequence[Chunk]) -> None:
        if self.why_no_states and any(span.reads == "states" for chunk in chunks for span in chunk.spans):
            raise ModelError(self.why_no_states)
        for sequence in [sequence for sequence, owner in self._owners.items() if owner() is None]:
            self._evict(sequence)
        pending = list(chunks)
        while pending:
            # A branch waits for its trunk. llama.cpp would split a call over recurrent sequences, and lose states.
            caches = {_cache(chunk) for chunk in pending}
            ready = [c for c in pending if _cache(c).parent not in caches] if self.can_branch else pending[:1]
            self._run_together(ready)
            pending = [chunk for chunk in pending if chunk not in ready]

    def _run_together(self, chunks: Sequence[Chunk]) -> None:
        busy = {_cache(chunk) for chunk in chunks}
        rows = [row for chunk in chunks for row in self._place(chunk, busy)]
        by_sequence = {_cache(chunk).sequence: chunk for chunk in chunks}
        for batch in self._batches(rows):
            while not self._context.decode(batch):
                self._make_room(busy)
            first_row = 0
            for sequence, run in groupby(batch, key=lambda row: row[2]):
                positions = [row[1] for row in run]
                self._collect(by_sequence[sequence], positions[0], positions[-1] + 1, first_row - positions[0])
                first_row += len(positions)

    def _batches(self, rows: Sequence[BatchRow]) -> Iterator[list[BatchRow]]:
        """llama.cpp's buffer for logits grows with the rows that need the head, so a call has few of those."""
        batch: list[BatchRow] = []
        outputs = 0
        for row in rows:
            if len(batch) == BATCH_TOKENS or outputs == self._context.sequences:
                yield batch
                batch, outputs = [], 0
            batch.append(row)
            outputs += row[3]
        yield batch

    def _needs_head(self, span: Span) -> bool:
        return span.reads == "logits" or span.layers is None or max(span.layers) >= self.lens.depth

    def _collect(self, chunk: Chunk, start: int, stop: int, shift: int) -> None:
        """These positions of the chunk's sequence were the last call's rows, moved by `shift`."""
        for span in clipped(chunk.spans, start, stop):
            rows = span.start + shift, span.stop + shift
            if span.reads == "logits":
                part = self._context.logits(*rows)
            else:
                part = self._context.states(*rows, span.layers or range(self.lens.depth + 2))
            span.take(part, span.start)
        if chunk.wants_logits and stop == chunk.stop:
            chunk.logits = self._context.logits(stop + shift - 1, stop + shift)[0]

    def _place(self, chunk: Chunk, busy: set[LlamaCache]) -> list[BatchRow]:
        """Give the chunk's cache a sequence and its new tokens. Returns the tokens that are not yet computed."""
        cache, computed = _cache(chunk), chunk.start
        parent, cache.parent = cache.parent, None
        if parent:
            cache.tokens = parent.tokens[: chunk.start]
        cache.tokens.extend(chunk.tokens)
        if cache.sequence is None:
            cache.sequence = self._free_sequence(busy)
            memory = self._context.memory
            # With a sliding window, llama.cpp may have dropped the parent's first tokens.
            if parent and parent.sequence and llama.llama_memory_seq_pos_min(memory, parent.sequence) == 0:
                llama.llama_memory_seq_cp(memory, parent.sequence, cache.sequence, 0, chunk.start)
            else:
                computed = 0
        # Now at the end, as the last one used.
        self._owners[cache.sequence] = self._owners.pop(cache.sequence, weakref.ref(cache))
        heads = {p for span in chunk.spans if self._needs_head(span) for p in range(span.start, span.stop)}
        if chunk.wants_logits:
            heads.add(chunk.stop - 1)
        return [(cache.tokens[p], p, cache.sequence, p in heads) for p in range(computed, chunk.stop)]

    def _free_sequence(self, busy: set[LlamaCache]) -> int:
        sequences = self._context.sequences
        is_full = len(self._owners) == sequences - 1
        if is_full and (sequences == _MOST_SEQUENCES or not self._grow(self._context.cells, 2 * sequences)):
            self._evict_oldest(busy)
        return next(sequence for sequence in range(1, self._context.sequences) if sequence not in self._owners)

    def _make_room(self, busy: set[LlamaCache]) -> None:
        cells = self._context.cells
        larger = min(2 * cells, self._most_cells or 2 * cells)
        if larger <= cells or not self._grow(larger, self._context.sequences):
            self._evict_oldest(busy)

    def _grow(self, cells: int, sequences: int) -> bool:
        """Move the cache into a larger context, if there is memory for one."""
        if (self.lane == "cpu" or SHARED_MEMORY) and cells * self.cache_bytes > free_ram():
            return False
        saved, size = self._context.save(), (self._context.cells, self._context.sequences)
        del self._context
        try:
            self._context = Context(self._model, self._threads, cells, sequences)
        except MemoryError:
            self._context = Context(self._model, self._threads, *size)
        self._context.restore(saved)
        return size != (self._context.cells, self._context.sequences)

    def _evict_oldest(self, busy: set[LlamaCache]) -> None:
        for sequence, owner in self._owners.items():
            if owner() not in busy:
                return self._evict(sequence)
        raise MemoryError(f"the cache cannot grow past {self._context.cells:,} tokens")

    def _evict(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._context.memory, sequence, -1, -1)
        if cache := self._owners.pop(sequence)():
            cache.sequence = None


def fixed_context(file: GgufFile) -> int | None:
    """Phi's position encoding changes once the cache is larger than this, which would spoil what the cache holds."""
    return file.setting("rope.scaling.original_context_length") if "rope_factors_long.weight" in file.weights else None


def _cache(chunk: Chunk) -> LlamaCache:
    assert isinstance(chunk.cache, LlamaCache)
    return chunk.cache
