"""The engine's forward calls on llama.cpp, whose cache starts small and grows with the load."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kenroute.models.engine.runner import Chunk, KVCache, Runner, Span, clipped
from kenroute.models.gguf.context import BATCH_TOKENS, Context, Model
from kenroute.models.gguf.file import GgufFile
from kenroute.models.gguf.lens import GgufLens
from kenroute.models.gguf.library import llama
from kenroute.models.loading.memory import free_ram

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


@dataclass
class _Run:
    """Neighbouring positions of a chunk's sequence, in one llama.cpp call."""

    chunk: Chunk
    start: int
    stop: int
    first_row: int


class LlamaRunner(Runner):
    lens: GgufLens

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
        for sequence in [sequence for sequence, owner in self._owners.items() if owner() is None]:
            self._evict(sequence)
        pending = list(chunks)
        while pending:
            # A branch waits for its trunk. llama.cpp would split a call over recurrent sequences, and lose states.
            caches = {_cache(chunk) for chunk in pending}
            ready = [c for c in pending if _cache(c).parent not in caches] if self.can_branch else pending[:1]
            self._run_together(ready)
            pending = [chunk for chunk in pending if not any(chunk is done for done in ready)]

    def _run_together(self, chunks: Sequence[Chunk]) -> None:
        busy = {_cache(chunk) for chunk in chunks}
        starts = [self._place(chunk, busy) for chunk in chunks]
        for rows, runs in self._batches(chunks, starts):
            while not self._context.decode(rows):
                self._make_room(busy)
            for run in runs:
                self._collect(run)

    def _batches(
        self, chunks: Sequence[Chunk], starts: Sequence[int]
    ) -> Iterator[tuple[list[tuple[int, int, int, bool]], list[_Run]]]:
        """llama.cpp's buffer for logits grows with the rows that need the head, so a call has few of those."""
        rows: list[tuple[int, int, int, bool]] = []
        runs: list[_Run] = []
        outputs = 0
        for chunk, start in zip(chunks, starts, strict=True):
            cache = _cache(chunk)
            assert cache.sequence is not None
            needs_head = {p for span in chunk.spans if self._needs_head(span) for p in range(span.start, span.stop)}
            if chunk.wants_logits:
                needs_head.add(chunk.stop - 1)
            for position in range(start, chunk.stop):
                if len(rows) == BATCH_TOKENS or outputs == self._context.sequences:
                    yield rows, runs
                    rows, runs, outputs = [], [], 0
                if not runs or runs[-1].chunk is not chunk:
                    runs.append(_Run(chunk, position, position, len(rows)))
                runs[-1].stop += 1
                rows.append((cache.tokens[position], position, cache.sequence, position in needs_head))
                outputs += position in needs_head
        yield rows, runs

    def _needs_head(self, span: Span) -> bool:
        return span.reads == "logits" or span.layers is None or max(span.layers) >= self.lens.depth

    def _collect(self, run: _Run) -> None:
        chunk, shift = run.chunk, run.first_row - run.start
        for span in clipped(chunk.spans, run.start, run.stop):
            rows = span.start + shift, span.stop + shift
            if span.reads == "logits":
                part = self._context.logits(*rows)
            else:
                part = self._context.states(*rows, span.layers or range(self.lens.depth + 2))
            span.take(part, span.start)
        if chunk.wants_logits and run.stop == chunk.stop:
            chunk.logits = self._context.logits(run.stop + shift - 1, run.stop + shift)[0]

    def _place(self, chunk: Chunk, busy: set[LlamaCache]) -> int:
        """Give the chunk's cache a sequence and its new tokens. Returns how many of its tokens are computed."""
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
        owner = self._owners.pop(cache.sequence, weakref.ref(cache))
        self._owners[cache.sequence] = owner  # now at the end, as the last one used
        return computed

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
        if self.lane == "cpu" and cells * self.cache_bytes > free_ram():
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
        sequence = next((sequence for sequence, owner in self._owners.items() if owner() not in busy), None)
        if sequence is None:
            raise MemoryError(f"the cache cannot grow past {self._context.cells:,} tokens")
        self._evict(sequence)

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
