"""llama.cpp, and the functions of ggml that llama-cpp-python leaves unbound."""

import ctypes
import logging
from collections import deque
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from kenroute.errors import ModelError

try:
    import llama_cpp as llama
    from llama_cpp._ctypes_extensions import load_shared_library
except (ImportError, OSError, RuntimeError) as error:
    raise ModelError(f"a GGUF model needs llama.cpp ({error}); run: pip install 'kenroute[gguf]'") from error

FOLDER = llama.llama_cpp._base_path  # of the shared libraries
log = logging.getLogger("kenroute.llama")
_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_errors: deque[str] = deque(maxlen=8)


class TensorShape(ctypes.Structure):
    """The start of a ggml_tensor."""

    _fields_ = [("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4)]


class TypeTraits(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    ]


class HeaderOptions(ctypes.Structure):
    _fields_ = [("no_alloc", c_bool), ("context", c_void_p)]


_ggml = load_shared_library("ggml-base", FOLDER)


def _base(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _ggml))


def _entry(name: str, result: Any) -> Any:
    """A function of a header and the number of one of its keys or tensors."""
    return _base(name, result, c_void_p, c_int64)


graph_tensor = _base("ggml_graph_get_tensor", POINTER(TensorShape), c_void_p, c_char_p)
set_output = _base("ggml_set_output", None, POINTER(TensorShape))
copy_tensor = _base("ggml_backend_tensor_get", None, POINTER(TensorShape), c_void_p, c_size_t, c_size_t)
type_traits = _base("ggml_get_type_traits", POINTER(TypeTraits), c_int)
open_header = _base("gguf_init_from_file", c_void_p, c_char_p, HeaderOptions)
close_header = _base("gguf_free", None, c_void_p)
data_offset = _base("gguf_get_data_offset", c_size_t, c_void_p)
key_count = _base("gguf_get_n_kv", c_int64, c_void_p)
key_name = _entry("gguf_get_key", c_char_p)
key_type = _entry("gguf_get_kv_type", c_int)
key_text = _entry("gguf_get_val_str", c_char_p)
key_data = _entry("gguf_get_val_data", c_void_p)
tensor_count = _base("gguf_get_n_tensors", c_int64, c_void_p)
tensor_name = _entry("gguf_get_tensor_name", c_char_p)
tensor_type = _entry("gguf_get_tensor_type", c_int)
tensor_shape = _entry("gguf_get_tensor_ne", POINTER(c_int64 * 4))
tensor_offset = _entry("gguf_get_tensor_offset", c_size_t)
tensor_size = _entry("gguf_get_tensor_size", c_size_t)


@llama.llama_log_callback
def _on_log(level: int, text: bytes, _: c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR:
        _errors.append(line)
    log.debug("%s", line)


def last_error() -> str:
    """Why the last call failed. Its first error names the cause, and the others only pass the failure up."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause


llama.llama_log_set(_on_log, None)
llama.llama_backend_init()
