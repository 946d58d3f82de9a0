"""One thread per device does all tensor work.

Each thread that runs torch gets its own OpenMP team, and teams that compete for the same cores are far slower than
one team taking turns. It also makes the engines' state single-threaded.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_here = threading.local()
_lanes: dict[str, ThreadPoolExecutor] = {}
_lock = threading.Lock()


def submit(work: Callable[[], T], device: str = "cpu") -> "Future[T]":
    with _lock:
        if device not in _lanes:
            _lanes[device] = ThreadPoolExecutor(1, f"kenroute-{device}", setattr, (_here, "device", device))
    return _lanes[device].submit(work)


def run(work: Callable[[], T], device: str = "cpu") -> T:
    """Run `work` on the device's thread and wait. Keep it to about a second, since decoding waits too."""
    if getattr(_here, "device", None) == device:
        return work()
    return submit(work, device).result()
