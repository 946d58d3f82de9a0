"""Runs the models for whatever a run still lacks, and stores each piece as soon as it is paid for."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeGuard, TypeVar

from kenroute.calls import Call
from kenroute.cascades.checkpoint import rest_unit
from kenroute.cascades.live import LiveSupplier
from kenroute.cascades.needs import Draft, Reading
from kenroute.cascades.spending.budget import Budget, OverRequestCap
from kenroute.errors import BudgetError, KenrouteError, SignalError, Unsupported
from kenroute.evaluation.runs.run import Finding, Run, RunRow
from kenroute.evaluation.runs.twins import shared_answers, twin_draft
from kenroute.measures.case import Case
from kenroute.policies.schema import Policy
from kenroute.signals.evidence import Evidence
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key

BATCH = 64
_CHECKPOINT = 8  # rows, for signals that need further model calls
_WORKERS = 8  # for a LangChain model, which states no concurrency
T = TypeVar("T")
Cases = Mapping[str, Case]  # by query


class Recorder:
    def __init__(
        self,
        run: Run,
        bench: Any,
        routes: Sequence[str],
        keys: Sequence[Key],
        retried: Sequence[Key] = (),
    ) -> None:
        """`retried` are the keys to read again where they could not be computed before."""
        self.run, self.routes = run, routes
        self._retried = set(retried)
        self._twins = {route: twin for route, twin in shared_answers(run.policy).items() if {route, twin} <= {*routes}}
        self._before = [key for key in keys if raw_signal(key.name).stage == "when"]
        self._after = {r: [k for k in keys if k.scope == r and raw_signal(k.name).stage == "verify"] for r in routes}
        self._captured = {route: [key for key in self._after[route] if not _is_expensive(key)] for route in routes}
        self.supplier = LiveSupplier(bench, self._captured, Budget(per_period=0, period=None))
        self.failures: list[tuple[str, KenrouteError]] = []  # (what, why); none of it is stored
        self.spent = 0.0
        self.refusal: KenrouteError | None = None  # once the money has run out
        self._stopped: set[str] = set()
        self._lock = threading.Lock()

    def spend_from(self, budget: Budget) -> None:
        """Until this is called, nothing that costs anything is done."""
        self.supplier = LiveSupplier(self.supplier.bench, self._captured, budget)

    def unprobed(self, row: RunRow) -> set[type[Evidence]]:
        """What the gate has yet to be asked about this row."""
        kinds = {raw_signal(key.name).needs for key in self._missing(self._before, row.query)}
        return {kind for kind in kinds if kind.source == "gate"}

    def unanswered(self, rows: Sequence[RunRow], route: str) -> list[RunRow]:
        """One row for each query that the route has yet to answer. A refusal is asked again, which is free."""
        drafts = self.run.drafts[route]
        todo = [r for r in rows if route not in r.outcomes and (r.query not in drafts or drafts[r.query].error)]
        for source, twin in self._twins.items():
            if twin == route:
                coming = {row.query for row in self.unanswered(rows, source)}
                todo = [row for row in todo if row.query not in coming]
        return list({row.query: row for row in todo}.values())

    def record(self, rows: Sequence[RunRow]) -> None:
        cases = {row.query: Case(row.parsed(), Call(in_batch=True)) for row in rows}
        for source in dict.fromkeys(raw_signal(key.name).needs.source for key in self._before):
            self._read([key for key in self._before if raw_signal(key.name).needs.source == source], cases)
        todos = {route: {row.query: cases[row.query] for row in self.unanswered(rows, route)} for route in self.routes}
        policy = self.run.policy
        if not self.refusal:
            self._buy(
                {route: todo for route, todo in todos.items() if not policy.in_process(policy.route(route).model)}
            )
        for route, todo in todos.items():
            if policy.in_process(policy.route(route).model):
                self._generate(route, self._admitted(route, todo))
            drafts = self.run.drafts[route]
            answered = {query: case for query, case in cases.items() if query in drafts and not drafts[query].error}
            for query, case in answered.items():
                if query not in todo and self._missing(self._after[route], query):
                    self.supplier.restore(route, case, drafts[query])
            self._read(self._captured[route], answered)
            queries = list(answered)
            for start in range(0, len(queries), _CHECKPOINT):
                some = {query: answered[query] for query in queries[start : start + _CHECKPOINT]}
                for needs in dict.fromkeys(
                    raw_signal(key.name).needs for key in self._after[route] if _is_expensive(key)
                ):
                    self._read([key for key in self._after[route] if raw_signal(key.name).needs is needs], some)

    def _missing(self, keys: Sequence[Key], query: str) -> tuple[Key, ...]:
        known = [(key, self.run.readings[key].get(query)) for key in keys]
        return tuple(k for k, r in known if r is None or (k in self._retried and isinstance(r.value, KenrouteError)))

    def _read(self, keys: Sequence[Key], cases: Cases) -> None:
        groups: dict[tuple[Key, ...], list[str]] = {}
        for query in cases:
            if missing := self._missing(keys, query):
                groups.setdefault(missing, []).append(query)
        for missing, queries in groups.items():
            start = time.perf_counter()
            readings = self.supplier.read(missing, [cases[query] for query in queries])
            self._store(queries, readings, time.perf_counter() - start)

    def _buy(self, todos: Mapping[str, Cases]) -> None:
        """All billed routes at once, a call at a time, so that a kill loses only the calls in flight."""
        admitted = {route: self._admitted(route, cases) for route, cases in todos.items()}
        queries = dict.fromkeys(query for cases in admitted.values() for query in cases)
        calls = [
            (route, {query: cases[query]}) for query in queries for route, cases in admitted.items() if query in cases
        ]
        failed = len(self.failures)
        policy = self.run.policy
        in_threads(lambda call: self._generate(*call), [(policy.route(call[0]).model, call) for call in calls], policy)
        counts = Counter(what for what, _ in self.failures[failed:])
        for route, cases in admitted.items():
            if counts[f"route {route}"] == len(cases) > BATCH // 2:
                self._stopped.add(route)  # the model is down; the rest would only wait for their timeouts

    def _admitted(self, route: str, cases: Cases) -> Cases:
        admitted, refused = {}, []
        refusals = self.supplier.admit(route, list(cases.values())) if cases else []
        for (query, case), refusal in zip(cases.items(), refusals, strict=True):
            if refusal is None:
                admitted[query] = case
            elif query not in self.run.drafts[route]:
                refused.append(Finding(query, route=route, draft=Draft(error=refusal)))
        self.run.add(refused)
        if route in self._stopped:
            first = next(error for what, error in self.failures if what == f"route {route}")
            self.failures += [(f"route {route}", first)] * len(admitted)
            return {}
        return admitted

    def _generate(self, route: str, cases: Cases) -> None:
        if not cases:
            return
        start, keys = time.perf_counter(), self._captured[route]
        drafts = dict(zip(cases, self.supplier.answer(route, list(cases.values())), strict=True))
        good = [query for query in cases if not drafts[query].error]
        readings: dict[str, Mapping[Key, Reading]] = {}
        try:
            if keys and good:
                readings = dict(zip(good, self.supplier.read(keys, [cases[query] for query in good]), strict=True))
        finally:  # the answers are paid for, whatever happens to their signals
            queries = [query for query in cases if self._lasts(f"route {route}", drafts[query].error, Unsupported)]
            found = [readings.get(query, {}) for query in queries]
            self._store(queries, found, time.perf_counter() - start, route, drafts)
        if route in self._twins:
            self._store_twins(route, {query: cases[query] for query in queries}, drafts)

    def _store_twins(self, route: str, cases: Cases, drafts: Mapping[str, Draft]) -> None:
        twin, findings = self._twins[route], []
        for query, case in cases.items():
            draft, keys = drafts[query], self._captured[twin]
            if draft.error:
                findings.append(Finding(query, route=twin, draft=Draft(error=draft.error)))
                continue
            (readings,) = self.supplier.read(keys, [case])
            seconds = sum(self.run.seconds[query].get(unit, 0.0) for unit in (f"answer:{route}", rest_unit(route)))
            kept = {k: r for k, r in readings.items() if self._lasts(str(k), r.value, Unsupported, SignalError)}
            findings.append(Finding(query, kept, twin, twin_draft(draft, route), {f"answer:{twin}": seconds}))
        self.run.add(findings)

    def _lasts(self, what: str, value: object, *kinds: type[KenrouteError]) -> bool:
        """Whether asking again would give the same. If not, it counts as a failure and is not stored."""
        if is_want_of_money(value):
            self.refusal = value
            return False
        if isinstance(value, KenrouteError) and (value.retryable or not isinstance(value, kinds)):
            self.failures.append((what, value))
            return False
        return True

    def _store(
        self,
        queries: Sequence[str],
        readings: Sequence[Mapping[Key, Reading]],
        seconds: float,
        route: str | None = None,
        drafts: Mapping[str, Draft] | None = None,
    ) -> None:
        kept, new = [], []
        for query, found in zip(queries, readings, strict=True):
            kept.append({k: r for k, r in found.items() if self._lasts(str(k), r.value, Unsupported, SignalError)})
            works = [reading.work for reading in kept[-1].values()] + ([drafts[query].work] if drafts else [])
            known = self.run.seconds[query]
            new.append({unit: cost for work in works for unit, cost in work.items() if unit not in known})
        # A batch is timed as a whole, so its seconds are shared out by cost, or evenly where all is free.
        total, units = sum(sum(work.values()) for work in new), sum(map(len, new))
        with self._lock:
            self.spent += total
        findings = []
        for query, found, work in zip(queries, kept, new, strict=True):
            times = {unit: round(seconds * (cost / total if total else 1 / units), 6) for unit, cost in work.items()}
            if found or drafts:
                findings.append(Finding(query, found, route, drafts[query] if drafts else None, times))
        self.run.add(findings)


def is_want_of_money(value: object) -> TypeGuard[BudgetError]:
    """A call that is too dear for one request fails only its own row."""
    return isinstance(value, BudgetError) and not isinstance(value, OverRequestCap)


def in_threads(work: Callable[[T], None], items: Sequence[tuple[str, T]], policy: Policy) -> None:
    """`items` are (model, item). Each model gets as many at once as it takes.

    On an interrupt, the calls in flight still finish and are stored.
    """
    sizes = {model: min(getattr(policy.models[model], "concurrency", _WORKERS), BATCH) for model, _ in items}
    pools = {model: ThreadPoolExecutor(size) for model, size in sizes.items()}
    try:
        for future in [pools[model].submit(work, item) for model, item in items]:
            future.result()
    finally:
        for wait in (False, True):
            for pool in pools.values():
                pool.shutdown(wait, cancel_futures=True)


def _is_expensive(key: Key) -> bool:
    return raw_signal(key.name).needs.source == "extra"
