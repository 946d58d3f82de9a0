"""`record` over Ray: workers run the models, and this process alone writes the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kenroute.cascades.spending.account import Account
from kenroute.cascades.spending.budget import Budget
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.runs.grades import Grader
from kenroute.evaluation.runs.recorder import BATCH, Recorder
from kenroute.evaluation.runs.run import Finding, Run, RunRow, conversations_of
from kenroute.measures.workbench import Workbench
from kenroute.models.specs import ModelSpec
from kenroute.policies.loading import parse_policy
from kenroute.policies.schema import Policy
from kenroute.records import Json
from kenroute.retrievers.foreign import ForeignRetriever
from kenroute.router.operations.cluster import last_line, ray_for
from kenroute.signals import registry
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key
from kenroute.telling import OnProgress

_PAID_SHARD = 8  # queries; a kill loses the shards in flight


@dataclass(frozen=True)
class Shard:
    """Some rows, with what the run holds on them already, so that nothing is paid for twice."""

    rows: list[RunRow]
    known: list[Finding]
    allowance: float | None = None  # its share of a budget


@dataclass(frozen=True)
class Recorded:
    rows: int
    findings: Sequence[Finding]
    failures: Sequence[tuple[str, KenrouteError]]
    spent: float
    refusal: KenrouteError | None  # if the allowance ran out


class _Scratch(Run):
    """A worker's run: one shard's worth, and never on disk."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(Path())
        self.policy = policy
        self.findings: list[Finding] = []

    def add(self, findings: Sequence[Finding]) -> None:
        with self._lock:
            self.findings += findings
            for finding in findings:
                self.remember(finding)


class Worker:
    def __init__(self, plain: Json, routes: Sequence[str], keys: Sequence[Key], retried: Sequence[Key]):
        policy = parse_policy(plain, Path.cwd(), needs_profile=False)
        self._recorder = Recorder(_Scratch(policy), Workbench(policy), routes, keys, retried)

    def record(self, shard: Shard) -> Recorded:
        recorder, policy = self._recorder, self._recorder.run.policy
        recorder.run = run = _Scratch(policy)
        for finding in shard.known:
            run.remember(finding)
        limit = Budget(policy.limits.max_cost_per_request, unit=policy.cost_unit)
        purse = Budget(per_period=shard.allowance, period=None, unit=limit.unit, within=limit)
        recorder.budget = Budget() if shard.allowance is None else purse
        recorder.failures, recorder.spent, recorder.refusal = [], 0.0, None
        recorder.record(shard.rows)
        spent = max(recorder.spent, purse.spent())
        return Recorded(len(shard.rows), run.findings, recorder.failures, spent, recorder.refusal)


def shards(run: Run, rows: Sequence[RunRow], workers: int, most: int = BATCH) -> list[Shard]:
    """A conversation stays together, and so do repeats of a query, since they share one answer."""
    size = min(most, math.ceil(len({row.query for row in rows}) / workers))
    found: list[Shard] = []
    holders: dict[str, Shard] = {}  # by query
    count = size  # of queries in the last shard
    for conversation in conversations_of(rows):
        if count >= size and any(row.query not in holders for row in conversation):
            found.append(Shard([], []))
            count = 0
        for row in conversation:
            if (query := row.query) not in holders:
                holders[query], count = found[-1], count + 1
                readings = {key: known[query] for key, known in run.readings.items() if query in known}
                found[-1].known.append(Finding(query, readings, seconds=run.seconds[query]))
                found[-1].known.extend(Finding(query, {}, route, one.get(query)) for route, one in run.drafts.items())
            holders[query].rows.append(row)
    return found


def record_sharded(
    recorder: Recorder,
    grades: Grader,
    rows: Sequence[RunRow],
    workers: int,
    on_progress: OnProgress,
) -> None:
    """Leaves the run and the recorder as `recorder.record(rows)` would.

    Under a budget the shards go out in rounds. Each has a share of what is left, and the judge is paid between rounds.
    """
    run, purse = recorder.run, recorder.budget
    _check(recorder)
    limits = run.policy.limits
    # A round's money is held in the ledger, where a server may be spending too. It is no single request's.
    ledger = Budget(None, limits.max_cost_per_period, limits.period, limits.ledger, run.policy.cost_unit)
    is_capped = purse.per_period is not None
    todo, done = shards(run, rows, workers, _PAID_SHARD if is_capped else BATCH), 0
    workers = min(workers, len(todo))
    with ray_for(workers) as each:
        import ray
        from ray.exceptions import RayError
        from ray.util import ActorPool

        # A worker that dies is started again. Its shard is tried once more, unless that would spend its share twice.
        kind = ray.remote(**each, max_restarts=3, max_task_retries=0 if is_capped else 1)(Worker)
        given = recorder.routes, recorder.keys, recorder.retried
        pool = ActorPool([kind.remote(run.policy.to_dict(), *given) for _ in range(workers)])
        lost: list[RayError] = []
        step = workers if is_capped else len(todo)
        for start in range(0, len(todo), step):
            round_, account = todo[start : start + step], Account(ledger)
            held = _left(purse) if is_capped else 0.0
            reservation = account.reserve(held)
            share = held / len(round_)
            for shard in round_:
                pool.submit(
                    lambda worker, shard: worker.record.remote(shard),
                    replace(shard, allowance=share) if is_capped else shard,
                )
            spent = 0.0
            while pool.has_next():
                try:
                    recorded: Recorded = pool.get_next_unordered()
                except RayError as error:  # the other shards are being paid for, so they are still collected
                    lost.append(error)
                    spent += share  # nobody knows how much of it was used
                    continue
                run.add(recorded.findings)
                recorder.failures += recorded.failures
                recorder.refusal = recorder.refusal or recorded.refusal
                spent += recorded.spent
                on_progress(done := done + recorded.rows, len(rows))
            Account(purse).settle(spent)
            account.settle(0.0, [reservation])
            recorder.spent += spent
            grades.grade([row for shard in round_ for row in shard.rows])
    if lost:
        raise KenrouteError(
            f"Ray's workers failed on {len(rows) - done:,} of {len(rows):,} rows ({last_line(lost[0])}). "
            "All else is stored: record again to retry them",
            retryable=True,
        )


def _left(purse: Budget) -> float:
    """What both the budget and the policy's cap for a period have left."""
    caps = [cap for cap in (purse, purse.within) if cap]
    return max(0.0, min(cap.per_period - cap.spent() for cap in caps if cap.per_period is not None))


def _check(recorder: Recorder) -> None:
    """A worker has the policy's text, and none of the caller's Python objects."""
    policy, bench = recorder.run.policy, recorder.bench
    used = {policy.model_of(route) for route in recorder.routes}
    own = [f"model '{name}'" for name in sorted(used) if type(policy.models[name]) is ModelSpec]
    own += [
        f"retriever '{name}'"
        for name in policy.retrievers
        if bench.has_retriever(name) and isinstance(bench.retriever(name), ForeignRetriever)
    ]
    own += [f"signal '{k.name}'" for k in recorder.keys if raw_signal(k.name).compute.__module__ == registry.__name__]
    if own:
        raise InputError(f"{own[0]} is a Python object, which Ray's workers cannot load; record without ray_workers")
