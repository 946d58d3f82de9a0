"""The process's one copy of each model."""

import ctypes
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
_models: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_kept: list[Any] = []
_loading = threading.Lock()  # one at a time, so that a check of free memory still holds when its load ends


def shared(build: Callable[..., T], *args: Any, key: Hashable = None, keep: bool = True) -> T:
    """`build(*args)`, made once for `key`, or else for those arguments. `build` must not call `shared`.

    With `keep=False`, the model is freed when its last user lets go of it.
    """
    key = key or (build, *args)
    if (model := _models.get(key)) is not None:
        return model
    # On a thread that then ends: an idle OpenMP team left behind would slow the compute thread's.
    with _loading, ThreadPoolExecutor(1) as pool:
        if (model := _models.get(key)) is None:
            model = _models[key] = pool.submit(build, *args).result()
            if keep:
                _kept.append(model)
            if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
                trim(0)  # glibc would keep the pages of all that loading has converted and replaced
    return model
