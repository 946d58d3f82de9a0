"""How much memory a model may take."""

from pathlib import Path

import psutil

from kenroute.errors import NoMemory


def free_ram() -> int:
    """Bytes, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        held = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())["anon"]
    except (OSError, ValueError, KeyError):
        return free
    return min(free, limit - int(held))


def require(what: str, needed: float, free: int, advice: str) -> None:
    if needed > free:
        raise NoMemory(
            f"{what} needs {needed / 1e9:.1f} GB to load and {free / 1e9:.1f} GB is free; free memory, {advice}"
        )
