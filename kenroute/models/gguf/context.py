"""A llama.cpp context: a KV cache of fixed size, and forward calls that keep every layer's output."""

import ctypes
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kenroute.errors import ModelError
from kenroute.models.gguf import library
from kenroute.models.gguf.library import llama

BATCH_TOKENS = 256
BatchRow = tuple[int, int, int, bool]  # token, position, sequence, and whether it needs the head
# The first block's input, by family. "inp_embd" is no choice: it also names an input that tokens leave unfilled.
_EMBEDDINGS = (b"inp_scaled", b"inp_embd_scaled", b"inpL", b"embd", b"model.embed_tokens", b"model.input_embed")
_BLOCKS = (b"nemotron_h_block_out", b"l_out")  # a block's output. Nemotron has an `l_out` too, before the residual
# llama.cpp sets up a thread's AMX registers once, and crashes if torch has used them since. So it has its own thread.
_THREAD = ThreadPoolExecutor(1, "llama.cpp")


class Model:
    """A loaded llama_model, freed when nothing uses it."""

    def __init__(self, path: bytes, **settings: Any) -> None:
        parameters = llama.llama_model_default_params()
        for name, value in settings.items():
            setattr(parameters, name, value)
        pointer = llama.llama_model_load_from_file(path, parameters)
        if not pointer:
            raise ModelError(
                f"llama.cpp cannot load {path.decode(errors='replace')} ({library.last_error()}). "
                "Fetch it again or, if its architecture is new, upgrade llama-cpp-python"
            )
        self.pointer = pointer
        weakref.finalize(self, llama.llama_model_free, pointer).atexit = False


class _StateKeeper:
    """Marks each layer's output as an output of llama.cpp's graph, so that it can be read after the call.

    llama.cpp shows its graph to a sampler while building it, so this poses as the sampler of a sequence that is never
    used. The evaluation callback would also give the states, but it enters Python at each of a step's thousand nodes,
    and each entry waits for the GIL.
    """

    def __init__(self, depth: int) -> None:
        self.tensors: list[Any] = []  # numbered as in `Lens`; null where the graph has none
        tensors = self.tensors
        names = [_EMBEDDINGS, *([b"%s-%d" % (name, layer) for name in _BLOCKS] for layer in range(depth))]
        names.insert(depth, [b"result_norm"])

        def mark(_: Any, __: Any, graph: int, sampled: Any) -> None:
            sampled.contents.logits = None  # adds nothing to the graph
            found = ((library.graph_tensor(graph, name) for name in choices) for choices in names)
            tensors[:] = [next(filter(None, candidates), None) for candidates in found]
            for tensor in filter(None, tensors):
                library.set_output(tensor)

        self._interface = llama.llama_sampler_i(
            backend_init=llama.llama_sampler_i_backend_init(lambda *_: True),
            backend_apply=llama.llama_sampler_i_backend_apply(mark),
        )
        self.chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(self.chain, llama.llama_sampler_init(ctypes.pointer(self._interface), None))


class Context:
    """Holds `cells` tokens in all. Its sequences are numbered from 1, and share the cells of a common start."""

    def __init__(self, model: Model, threads: int, cells: int, sequences: int) -> None:
        self.cells, self.sequences = cells, sequences
        self.hidden = llama.llama_model_n_embd(model.pointer)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model.pointer))
        self._keeper = keeper = _StateKeeper(llama.llama_model_n_layer(model.pointer))
        sampler = llama.llama_sampler_seq_config(0, ctypes.cast(keeper.chain, ctypes.c_void_p))
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = cells, sequences, True
        settings.n_batch = settings.n_ubatch = BATCH_TOKENS
        settings.n_threads = settings.n_threads_batch = threads
        settings.samplers, settings.n_samplers = ctypes.pointer(sampler), 1
        pointer = llama.llama_init_from_model(model.pointer, settings)
        if not pointer:
            raise MemoryError(f"llama.cpp cannot make a cache of {cells:,} tokens ({library.last_error()})")
        self._pointer, self.memory = pointer, llama.llama_get_memory(pointer)
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        weakref.finalize(self, _free, pointer, self._batch, keeper, model).atexit = False

    def decode(self, rows: Sequence[BatchRow]) -> bool:
        """False if the cache has no room."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (token, position, sequence, output) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, output
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        status = _THREAD.submit(llama.llama_decode, self._pointer, batch).result()
        if status not in (0, 1):
            raise RuntimeError(library.last_error())
        llama.llama_synchronize(self._pointer)
        self._rows = len(rows)
        self._outputs = [number for number, row in enumerate(rows) if row[3]]
        return status == 0

    def logits(self, start: int, stop: int) -> np.ndarray:
        """[rows, vocabulary] of the last call, for rows that asked for the head."""
        logits = np.empty((stop - start, self._vocabulary), np.float32)
        ctypes.memmove(logits.ctypes.data, llama.llama_get_logits_ith(self._pointer, start), logits.nbytes)
        return logits

    def states(self, start: int, stop: int, layers: Sequence[int]) -> np.ndarray:
        """[rows, layers, hidden] of the last call. The last block runs only for rows that asked for the head."""
        states = np.empty((len(layers), stop - start, self.hidden), np.float32)
        address, size = states.ctypes.data, states[0].nbytes
        for number, layer in enumerate(layers):
            tensor = self._keeper.tensors[layer]
            if tensor is None:
                raise LookupError(f"llama.cpp does not name the output of layer {layer}")
            kind, (width, rows, *rest) = tensor.contents.type, tensor.contents.ne
            if (kind, width, rest) != (0, self.hidden, [1, 1]) or rows not in (self._rows, len(self._outputs)):
                raise LookupError(f"layer {layer} does not give one state for each token")
            first = start if rows == self._rows else self._outputs.index(start)
            library.copy_tensor(tensor, address + number * size, first * self.hidden * 4, size)
        return states.swapaxes(0, 1)

    def save(self) -> ctypes.Array:
        """The cache's contents, which `restore` can put into a larger context."""
        size = llama.llama_state_get_size(self._pointer)
        saved = (ctypes.c_uint8 * size)()
        llama.llama_state_get_data(self._pointer, saved, size)
        return saved

    def restore(self, saved: ctypes.Array) -> None:
        if not llama.llama_state_set_data(self._pointer, saved, len(saved)):
            raise RuntimeError(library.last_error())


def _free(pointer: Any, batch: Any, keeper: _StateKeeper, _: Model) -> None:
    llama.llama_free(pointer)
    llama.llama_batch_free(batch)
    llama.llama_sampler_free(keeper.chain)
