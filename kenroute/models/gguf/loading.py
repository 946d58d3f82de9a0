"""Loading a GGUF model, and refusing one that would not fit, cannot be read or would end the process."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

import numpy as np
import psutil

from kenroute.errors import ModelError, NoMemory
from kenroute.models.chat.chat_format import ChatFormat
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.runner import Chunk, Span
from kenroute.models.gguf import library
from kenroute.models.gguf.context import Model
from kenroute.models.gguf.file import GgufFile
from kenroute.models.gguf.library import llama
from kenroute.models.gguf.runner import SHARED_MEMORY, LlamaRunner
from kenroute.models.gguf.spec import GgufSpec
from kenroute.models.gguf.tokenizer import GgufChatFormat
from kenroute.models.loading.memory import free_ram, require
from kenroute.storage import cache_folder, digest, make_folder

log = logging.getLogger(__name__)
# With the caller's import path, so that it loads the same kenroute and the same llama.cpp.
_TRIAL = "import sys; sys.path[:] = sys.argv[3:]; import kenroute.models.gguf.loading as m; m.trial(*sys.argv[1:3])"
_REPACKED, _PLAIN = "repacked", "plain"  # how the weights lie in memory: for this CPU's kernels, or as in the file


def vetted(spec: GgufSpec) -> GgufFile:
    """llama.cpp aborts on some damaged files, so a file that is new to this user is first loaded by a child process."""
    file = GgufFile(spec.fetch())
    paths = [*file.paths, library.FOLDER]
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    marks = cache_folder() / "gguf" / digest([stamps, spec.gpu_layers])
    layout = next((one for one in (_REPACKED, _PLAIN) if os.path.exists(marks.with_suffix(f".{one}"))), None)
    if layout is None:
        _check_memory(spec, file)
        layout = _working_layout(spec, file)
        with contextlib.suppress(OSError):  # with no place for the mark, each start has its trial
            make_folder(marks.parent)
            marks.with_suffix(f".{layout}").touch()
    if layout == _PLAIN:
        file.repack = False
        log.warning(
            "this build of llama.cpp crashes in its kernels for this CPU, so %s runs on slower ones. GCC 12 "
            "miscompiles those for AMX; to mend them, run: CXXFLAGS='-fno-tree-dse -fno-dse' pip install "
            "--force-reinstall --no-cache-dir --no-deps llama-cpp-python==%s",
            file.path.name,
            llama.__version__,
        )
    return file


def _working_layout(spec: GgufSpec, file: GgufFile) -> str:
    found = spec.changed(gguf=str(file.path), hf=None)
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}  # else ggml starts a debugger
    for layout in (_REPACKED, _PLAIN):
        command = [sys.executable, "-c", _TRIAL, found.model_dump_json(), layout, *sys.path]
        done = subprocess.run(command, env=quiet, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if not done.returncode:
            return layout
        if done.returncode != -signal.SIGILL:
            said = done.stderr.strip().splitlines()
            raise ModelError(
                f"llama.cpp crashes on {file.path} ({said[-1] if said else f'exit status {done.returncode}'}). "
                "Fetch it again or, if its architecture is new, upgrade llama-cpp-python"
            )
    raise ModelError("llama.cpp uses instructions that this CPU lacks; build llama-cpp-python again on this machine")


def trial(spec_json: str, layout: str) -> None:
    spec = GgufSpec.model_validate_json(spec_json)
    file = GgufFile(spec.fetch())
    file.repack = layout == _REPACKED
    with contextlib.suppress(ModelError):  # the parent will meet it too, and report it
        load_engine(spec, file, GgufChatFormat(spec.model_name, file, spec.template_options))


def load_engine(spec: GgufSpec, file: GgufFile, chat: ChatFormat) -> Engine:
    assert isinstance(chat, GgufChatFormat)
    _check_memory(spec, file)
    log.info("loading %s", file.path.name)
    # Read, and not mapped: repacked weights would be in memory twice, and overwriting a mapped file ends the process.
    model = Model(
        os.fsencode(file.path),
        n_gpu_layers=-1 if spec.gpu_layers is None else spec.gpu_layers,
        load_mode=llama.LLAMA_LOAD_MODE_NONE,
        use_extra_bufts=file.repack,
    )
    ids = (chat.eos, *chat.encode_text("Is this"))
    try:
        runner = LlamaRunner(file, model, spec.threads or _cores(), "cuda" if _on_gpu(spec) else "cpu")
        _check(runner, file, ids)
    except RuntimeError as error:
        raise ModelError(f"llama.cpp cannot run {file.path.name} ({error}); use another model") from error
    except MemoryError as error:
        raise NoMemory(f"{file.path.name}: {error}; free memory, or lower gpu_layers") from error
    return Engine(chat.name, chat, runner, chat.ends, file.parameters)


def _check(runner: LlamaRunner, file: GgufFile, ids: Sequence[int]) -> None:
    """A model whose states cannot be read still answers, and gives the signals that need only logits."""
    chunk = Chunk(runner.new_cache(), ids, wants_logits=True)
    runner.run([chunk])
    if not np.isfinite(chunk.logits).all():
        raise ModelError(f"{file.path} is damaged: its logits are not numbers; fetch it again")
    chunk = Chunk(runner.new_cache(), ids, [Span(len(ids) - 1, len(ids))], wants_logits=True)
    try:
        runner.run([chunk])
        runner.lens.check(chunk.spans[0].value[0], chunk.logits)
    except LookupError as error:
        runner.why_no_states = (
            f"the hidden states of {file.path.name} ({file.architecture}) cannot be read: {error}. "
            "Use another model, or signals such as mean_logprob"
        )


def _on_gpu(spec: GgufSpec) -> bool:
    has_gpu = llama.llama_supports_gpu_offload()
    if spec.gpu_layers and not has_gpu:
        raise ModelError(
            f"model '{spec.model_name}' sets gpu_layers, but llama.cpp finds no GPU; "
            "remove the key, or install a build of llama-cpp-python for your GPU"
        )
    return has_gpu and spec.gpu_layers != 0


def _check_memory(spec: GgufSpec, file: GgufFile) -> None:
    if not _on_gpu(spec) or SHARED_MEMORY:
        advice = "or use a smaller quantisation (such as Q4_K_M), a smaller model or a remote one"
        require(file.path.name, file.size, free_ram(), advice)


def _cores() -> int:
    """As torch chooses: OMP_NUM_THREADS, else the physical cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked):
        return int(asked)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
