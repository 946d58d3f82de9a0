"""`record` over Ray: workers run the models, and this process alone writes the run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kenroute.cascades.needs import Draft, Reading
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.runs.filling import BATCH, Recorder
from kenroute.evaluation.runs.run import Finding, Run, RunRow
from kenroute.measures.workbench import Workbench
from kenroute.models.specs import ModelSpec
from kenroute.policies.loading import parse_policy
from kenroute.retrievers.foreign import ForeignRetriever
from kenroute.router.operations.cluster import last_line, ray_for
from kenroute.signals import custom
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key


@dataclass(frozen=True)
class Shard:
    """Some rows, with what the run holds on them already, so that nothing is paid for twice."""

    rows: Sequence[RunRow]
    drafts: Mapping[str, dict[str, Draft]]
    readings: Mapping[Key, dict[str, Reading]]
    seconds: Mapping[str, dict[str, float]]


@dataclass(frozen=True)
class Recorded:
    rows: int
    findings: Sequence[Finding]
    failures: Sequence[tuple[str, KenrouteError]]
    spent: float


class _Scratch(Run):
    """A worker's run: one shard's worth, and never on disk."""

    def __init__(self, policy: dict[str, Any]) -> None:
        super().__init__(Path())
        self.policy = parse_policy(policy, Path.cwd(), needs_profile=False)
        self.findings: list[Finding] = []

    def begin(self, shard: Shard) -> None:
        self.findings = []
        tables: Any = ((self.drafts, shard.drafts), (self.readings, shard.readings), (self.seconds, shard.seconds))
        for table, known in tables:
            table.clear()
            table.update(known)

    def add(self, findings: Sequence[Finding]) -> None:
        with self._lock:
            self.findings += findings
            for finding in findings:
                for key, reading in finding.readings.items():
                    self.readings[key][finding.query] = reading
                if finding.route and finding.draft:
                    self.drafts[finding.route][finding.query] = finding.draft
                self.seconds[finding.query] = dict(finding.seconds) | self.seconds[finding.query]


class Worker:
    def __init__(self, policy: dict[str, Any], routes: Sequence[str], keys: Sequence[Key], retried: Sequence[Key]):
        self._run = _Scratch(policy)
        self._recorder = Recorder(self._run, Workbench(self._run.policy), routes, keys, retried)

    def record(self, shard: Shard) -> Recorded:
        recorder = self._recorder
        failed, spent = len(recorder.failures), recorder.spent
        self._run.begin(shard)
        recorder.record(shard.rows)
        return Recorded(len(shard.rows), self._run.findings, recorder.failures[failed:], recorder.spent - spent)


def shards(run: Run, rows: Sequence[RunRow], workers: int) -> list[Shard]:
    """Repeats of a query stay together, since they share one answer."""
    by_query: dict[str, list[RunRow]] = {}
    for row in rows:
        by_query.setdefault(row.query, []).append(row)
    queries = list(by_query)
    size = min(BATCH, math.ceil(len(queries) / workers))

    def part(table: Mapping[str, Any], some: Sequence[str]) -> dict[str, Any]:
        return {query: table[query] for query in some if query in table}

    return [
        Shard(
            [row for query in some for row in by_query[query]],
            {route: part(drafts, some) for route, drafts in run.drafts.items()},
            {key: part(readings, some) for key, readings in run.readings.items()},
            part(run.seconds, some),
        )
        for some in (queries[start : start + size] for start in range(0, len(queries), size))
    ]


def record_sharded(
    recorder: Recorder,
    rows: Sequence[RunRow],
    keys: Sequence[Key],
    retried: Sequence[Key],
    workers: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Leaves the run and the recorder as `recorder.record(rows)` would."""
    run = recorder.run
    _check(recorder, keys)
    todo, done = shards(run, rows, workers), 0
    workers = min(workers, len(todo))
    with ray_for(workers) as each:
        import ray
        from ray.exceptions import RayError
        from ray.util import ActorPool

        # A worker that dies is started again, and its shard is tried once more.
        kind = ray.remote(**each, max_restarts=3, max_task_retries=1)(Worker)
        pool = ActorPool([kind.remote(run.policy.to_dict(), recorder.routes, keys, retried) for _ in range(workers)])
        for shard in todo:
            pool.submit(lambda worker, shard: worker.record.remote(shard), shard)
        lost: list[RayError] = []
        while pool.has_next():
            try:
                recorded: Recorded = pool.get_next_unordered()
            except RayError as error:  # the other shards are being paid for, so they are still collected
                lost.append(error)
                continue
            run.add(recorded.findings)
            recorder.failures += recorded.failures
            recorder.spent += recorded.spent
            on_progress(done := done + recorded.rows, len(rows))
    if lost:
        raise KenrouteError(
            f"Ray's workers failed on {len(rows) - done:,} of {len(rows):,} rows ({last_line(lost[0])}). "
            "All else is stored: record again to retry them",
            retryable=True,
        )


def _check(recorder: Recorder, keys: Sequence[Key]) -> None:
    """A worker has the policy's text, and none of the caller's Python objects."""
    policy, bench = recorder.run.policy, recorder.supplier.bench
    used = {policy.route(route).model for route in recorder.routes}
    own = [f"model '{name}'" for name in sorted(used) if type(policy.models[name]) is ModelSpec]
    own += [
        f"retriever '{name}'"
        for name in policy.retrievers
        if bench.has_retriever(name) and isinstance(bench.retriever(name), ForeignRetriever)
    ]
    own += [f"signal '{k.name}'" for k in keys if raw_signal(k.name).compute.__module__ == custom.__name__]
    if own:
        raise InputError(f"{own[0]} is a Python object, which Ray's workers cannot load; record without ray_workers")
