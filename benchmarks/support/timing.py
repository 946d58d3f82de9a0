"""What the benchmarks of speed share: a warm router, a stopwatch, memory, and a report on targets."""

import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
import yaml

from kenroute import Router

GLU = {"glu": {"at_least": -1000}}  # it is computed, and always holds
TOPICS = "tides volcanoes bees bridges glaciers clocks deserts rivers comets forests trains bread maps wind salt glass"


def warmed(policy: dict) -> Router:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "policy.yaml").write_text(yaml.safe_dump(policy))
        router = Router(path)
    router.ask("Is it warm yet?", max_tokens=2)
    return router


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def time(self, name: str, work: Callable, *arguments: object, per: int = 1, **options: object):
        start = time.perf_counter()
        outcome = work(*arguments, **options)
        self.seconds[name].append((time.perf_counter() - start) / per)
        return outcome

    def ratio(self, label: str, top: str, bottom: str) -> None:
        ratios = [a / b for a, b in zip(self.seconds[top], self.seconds[bottom], strict=True)]
        times = ", ".join(f"{name} {statistics.median(self.seconds[name]):.3f} s" for name in (top, bottom))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}, {len(ratios)} runs"
        print(f"{label}: {statistics.median(ratios):.2f}x ({spread}; {times})", flush=True)


def private_megabytes() -> float:
    """Resident memory, less the mapped files that the system can drop."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def report_targets(parts: Iterable[tuple[str, dict, dict[str, bool]]], out: Path | None) -> None:
    """Print each part's name, figures and targets as it comes. Exits 1 if a target is missed."""
    figures: dict[str, object] = {"machine": f"{platform.machine()}, {os.cpu_count()} cores"}
    passed = True
    print(figures["machine"])
    for part, report, targets in parts:
        figures[part] = report | {"targets": targets}
        print(f"\n{part}")
        for name, value in report.items():
            print(f"  {name}: {json.dumps(value)}")
        for target, met in targets.items():
            print(f"  {'met   ' if met else 'MISSED'} {target}", flush=True)
        passed &= all(targets.values())
    if out:
        out.write_text(json.dumps(figures, indent=1) + "\n")
    sys.exit(not passed)
