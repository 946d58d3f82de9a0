"""Finding a GGUF file and reading its header, which refuses a file that is not whole."""

import ctypes
import hashlib
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kenroute.errors import ModelError
from kenroute.models.gguf import library
from kenroute.models.gguf.library import llama
from kenroute.models.gguf.spec import shard_names

_FLOAT32, _TEXT = 0, 8  # of ggml_type; of gguf_type
_NUMBERS: dict[int, Any] = {4: ctypes.c_uint32, 5: ctypes.c_int32, 6: ctypes.c_float, 10: ctypes.c_uint64}
_SAMPLED_BYTES = 1024  # of each tensor


@dataclass(frozen=True)
class Weight:
    """A tensor where it lies in the file."""

    path: Path
    offset: int
    size: int  # bytes
    type: int  # a ggml_type
    shape: tuple[int, ...]  # the width of a row first

    def row(self, number: int) -> np.ndarray:
        """[width] in float32. Read, and not mapped, so that the weights are not held in memory twice."""
        size = self.size // math.prod(self.shape[1:])
        stored = np.fromfile(self.path, np.uint8, size, offset=self.offset + number * size)
        if len(stored) != size:
            raise ModelError(f"{self.path} changed while it was in use; start again")
        if self.type == _FLOAT32:
            return stored.view(np.float32)
        row = np.empty(self.shape[0], np.float32)
        library.type_traits(self.type).contents.to_float(stored.ctypes.data, row.ctypes.data, row.size)
        return row


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in shard_names(path.name)]
        self.path = self.paths[0]
        self.repack = True  # whether llama.cpp may rearrange the weights for this CPU's kernels
        self.metadata: dict[str, Any] = {}  # texts and single numbers only
        self.weights: dict[str, Weight] = {}
        for shard in self.paths:
            self._read_header(shard)
        self.architecture = str(self.metadata.get("general.architecture", "unknown"))
        self.size = sum(weight.size for weight in self.weights.values())
        self.parameters = sum(math.prod(weight.shape) for weight in self.weights.values())

    def setting(self, key: str) -> Any:
        """One of the architecture's own keys, or None."""
        return self.metadata.get(f"{self.architecture}.{key}")

    @property
    def quantization(self) -> str:
        """Such as Q4_K_M."""
        name = llama.llama_ftype_name(int(self.metadata.get("general.file_type", -1))).decode()
        return name.replace(" - Medium", "_M").replace(" - Small", "_S").replace(" - Large", "_L")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a sample from every tensor. It tells models apart at once, and is the same for a copy."""
        hashed = hashlib.sha256()
        for name, weight in sorted(self.weights.items()):
            count = min(_SAMPLED_BYTES, weight.size)
            sample = np.fromfile(weight.path, np.uint8, count, offset=weight.offset + (weight.size - count) // 2)
            hashed.update(f"{name} {weight.type} {weight.shape}".encode() + sample.tobytes())
        return hashed.hexdigest()[:16]

    def _read_header(self, path: Path) -> None:
        _check_start(path)
        header = library.open_header(os.fsencode(path), library.HeaderOptions(no_alloc=True))
        if not header:
            raise ModelError(f"{path} is cut short or damaged ({library.last_error()}); fetch it again")
        try:
            for key in range(library.key_count(header)):
                name, kind = library.key_name(header, key).decode(errors="replace"), library.key_type(header, key)
                if kind == _TEXT:
                    self.metadata.setdefault(name, library.key_text(header, key).decode(errors="replace"))
                elif kind in _NUMBERS:
                    self.metadata.setdefault(name, _NUMBERS[kind].from_address(library.key_data(header, key)).value)
            weights = {
                library.tensor_name(header, number).decode(errors="replace"): Weight(
                    path,
                    library.data_offset(header) + library.tensor_offset(header, number),
                    library.tensor_size(header, number),
                    library.tensor_type(header, number),
                    tuple(library.tensor_shape(header, number).contents),
                )
                for number in range(library.tensor_count(header))
            }
        finally:
            library.close_header(header)
        whole, found = max((w.offset + w.size for w in weights.values()), default=0), path.stat().st_size
        if found < whole:
            raise ModelError(f"{path} is cut short: it has {found:,} of {whole:,} bytes; fetch it again")
        self.weights |= weights


def _check_start(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read the GGUF file {path}: {error.strerror}; correct `gguf`") from error
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, and not the GGUF file itself; run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise ModelError(
            f"{path} is not a GGUF file. If it was downloaded, fetch it again; "
            "for a model in safetensors, give its folder as `hf`"
        )
