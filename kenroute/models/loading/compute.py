"""One thread per device does all tensor work.

Each thread that runs torch gets its own OpenMP team, and teams that compete for the same cores are far slower than
one team taking turns. It also makes the engines' state single-threaded.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
_lanes: dict[str, ThreadPoolExecutor] = {}


def submit(work: Callable[[], T], device: str = "cpu") -> "Future[T]":
    if device not in _lanes:  # an executor starts no thread until it is used, so the loser of a race costs nothing
        _lanes.setdefault(device, ThreadPoolExecutor(1, f"kenroute-{device}"))
    return _lanes[device].submit(work)


def run(work: Callable[[], T], device: str = "cpu") -> T:
    """Wait for `work` on the device's thread, from another. Keep it to about a second, since decoding waits too."""
    return submit(work, device).result()


def dismiss_callers_team() -> None:
    """End the idle OpenMP team of this thread, which gets a new one when it next needs it.

    Once a process has more such threads than cores, GNU's runtime lets them sleep between operations. So a caller who
    has also run an embedder or FAISS would wait half as long again for each token.
    """
    if "cpu" in _lanes:
        with suppress(AttributeError, OSError):  # another runtime, or none
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)  # 1 keeps the thread's settings
