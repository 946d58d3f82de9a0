"""Runs the models for whatever a run still lacks, and stores each piece as soon as it is paid for."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain

from kenroute.calls import Call
from kenroute.cascades.checkpoint import rest_unit
from kenroute.cascades.drafting import Drafting, restore
from kenroute.cascades.live import admit, read
from kenroute.cascades.needs import Draft
from kenroute.cascades.spending.account import Account, OverRequestCap
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.ticket import Batch, Ticket
from kenroute.concurrency import blocking, gathered, in_thread
from kenroute.errors import BudgetError, KenrouteError, SignalError, Unsupported
from kenroute.evaluation.runs.run import Finding, Run, RunRow, conversations_of
from kenroute.evaluation.runs.twins import shared_answers, twin_draft
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Query
from kenroute.signals.evidence import Kind
from kenroute.signals.registry import needs_of, raw_signal
from kenroute.signals.signal import Key

BATCH = 64
_CHECKPOINT = 8  # rows, for signals that need further model calls
_AT_ONCE = 8  # calls to a LangChain model, which states no concurrency
Tickets = Mapping[str, Ticket]  # by query
Errand = Callable[[], Awaitable[None]]


class Recorder:
    """`retried` are the keys to read again where they could not be computed before."""

    def __init__(
        self, run: Run, bench: Workbench, routes: Sequence[str], keys: Sequence[Key], retried: Sequence[Key]
    ) -> None:
        self.run, self.bench, self.routes, self.keys, self.retried = run, bench, routes, keys, retried
        self.budget = Budget(per_period=0, period=None)  # until the user has allowed more
        self.failures: list[tuple[str, KenrouteError]] = []  # (what, why); none of it is stored
        self.spent = 0.0
        self.refusal: KenrouteError | None = None  # once the money has run out
        self._twins = {route: twin for route, twin in shared_answers(run.policy).items() if {route, twin} <= {*routes}}
        self._down: dict[str, tuple[str, KenrouteError]] = {}  # by route: its first failure
        # Signals in groups that are read together: those of the query, those that come with a route's answer, and
        # those of an answer that need further calls.
        self._before: dict[str, list[Key]] = defaultdict(list)
        self._captured: dict[str | None, list[Key]] = defaultdict(list)
        self._extra: dict[str | None, dict[object, list[Key]]] = defaultdict(dict)
        for key in keys:
            signal = raw_signal(key.name)
            if signal.stage == "when":
                self._before[signal.needs.source].append(key)
            elif signal.needs.source == "extra":
                self._extra[key.scope].setdefault(signal.needs, []).append(key)
            else:
                self._captured[key.scope].append(key)

    def drop(self, routes: Collection[str]) -> None:
        """The run goes on without these routes. Their answers stay stored."""
        policy = self.run.policy
        self.run.policy = policy.changed(routes=tuple(route for route in policy.routes if route.name not in routes))
        self.run.save_manifest()
        self.routes = [route for route in self.routes if route not in routes]

    def unprobed(self, row: RunRow) -> set[Kind]:
        """What the gate has yet to be asked about this row."""
        return {needs_of(key) for key in self._missing(self._before.get("gate", ()), row.query)}

    def unanswered(self, rows: Sequence[RunRow], route: str) -> list[RunRow]:
        """One row for each query that the route has yet to answer. A refusal is asked again, which is free."""
        todo = {row.query: row for row in rows if route not in row.outcomes and not self._has(route, row.query)}
        for source, twin in self._twins.items():
            if twin == route:
                for coming in self.unanswered(rows, source):
                    todo.pop(coming.query, None)
        return list(todo.values())

    def ticket(self, query: Query, batch: Batch) -> Ticket:
        return Ticket(query, Call(in_batch=True), bench=self.bench, account=Account(self.budget), batch=batch)

    def record(self, rows: Sequence[RunRow]) -> None:
        batch: Batch = {}
        blocking(self._record(rows, {row.query: self.ticket(row.parsed(), batch) for row in rows}))

    def lasts(self, what: str, value: object, *kinds: type[KenrouteError]) -> bool:
        """Whether asking again would give the same. If not, it counts as a failure and is not stored."""
        # A call that is too dear for one request fails only its own row.
        if isinstance(value, BudgetError) and not isinstance(value, OverRequestCap):
            self.refusal = value
            return False
        if isinstance(value, KenrouteError) and (value.retryable or not isinstance(value, kinds)):
            self.failures.append((what, value))
            return False
        return True

    async def in_turn(self, errands: Mapping[str, Sequence[Sequence[Errand]]]) -> None:
        """Each model runs as many lists of errands at once as it takes. If cancelled, those in flight still end."""
        ended = asyncio.Event()

        async def serve(queue: deque[Sequence[Errand]]) -> None:
            while queue:
                for errand in queue.popleft():
                    if ended.is_set():
                        return
                    await errand()

        tasks = []
        for model, lists in errands.items():
            spec, queue = self.run.policy.models[model], deque(lists)
            at_once = getattr(spec, "concurrency", BATCH if spec.in_process else _AT_ONCE)
            tasks += [asyncio.create_task(serve(queue)) for _ in range(min(at_once, BATCH))]
        try:
            await asyncio.shield(asyncio.gather(*tasks))
        finally:
            ended.set()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _record(self, rows: Sequence[RunRow], tickets: Tickets) -> None:
        policy = self.run.policy
        for keys in self._before.values():
            await self._read(keys, tickets)
        todos = {
            route: {row.query: tickets[row.query] for row in self.unanswered(rows, route)} for route in self.routes
        }
        local = [route for route in todos if policy.in_process(policy.model_of(route))]
        if not self.refusal:
            await self._buy(
                rows, {route: await self._admitted(route, todos[route]) for route in todos if route not in local}
            )
        for route, todo in todos.items():
            if route in local:
                await self._generate(route, await self._admitted(route, todo))
            await self._read_answers(
                route, {query: ticket for query, ticket in tickets.items() if self._has(route, query)}
            )

    def _has(self, route: str, query: str) -> bool:
        draft = self.run.drafts[route].get(query)
        return draft is not None and not draft.error

    def _missing(self, keys: Iterable[Key], query: str) -> list[Key]:
        missing = []
        for key in keys:
            known = self.run.readings[key].get(query)
            if known is None or (isinstance(known.value, KenrouteError) and key in self.retried):
                missing.append(key)
        return missing

    async def _read_answers(self, route: str, tickets: Tickets) -> None:
        groups = self._extra[route].values()
        for query, ticket in tickets.items():
            if route not in ticket.answered and self._missing(chain(self._captured[route], *groups), query):
                restore(ticket, route, self.run.drafts[route][query])
        await self._read(self._captured[route], tickets)
        items = list(tickets.items())
        for start in range(0, len(items), _CHECKPOINT):
            for keys in groups:
                await self._read(keys, dict(items[start : start + _CHECKPOINT]))

    async def _read(self, keys: Sequence[Key], tickets: Tickets) -> None:
        start = time.perf_counter()
        findings = [Finding(query) for query in tickets if self._missing(keys, query)]
        await gathered(self._fill(one, self._missing(keys, one.query), tickets) for one in findings)
        await self._store([one for one in findings if one.readings], start)

    async def _fill(self, finding: Finding, keys: Sequence[Key], tickets: Tickets) -> None:
        if not keys or (finding.draft and finding.draft.error):
            return
        readings = await read(tuple(keys), tickets[finding.query])
        for key, reading in readings.items():
            if self.lasts(str(key), reading.value, Unsupported, SignalError):
                finding.readings[key] = reading

    async def _buy(self, rows: Sequence[RunRow], todos: Mapping[str, Tickets]) -> None:
        """All hosted routes at once, and a call at a time, so that a kill loses only the calls in flight.

        A conversation's turns go in order, so that each finds in the provider's cache what it would in service.
        """
        errands: dict[str, list[list[Errand]]] = defaultdict(list)
        waiting = {route: dict(tickets) for route, tickets in todos.items()}
        for conversation in conversations_of(rows) if todos else ():
            for route, left in waiting.items():
                turns = [{row.query: ticket} for row in conversation if (ticket := left.pop(row.query, None))]
                errands[self.run.policy.model_of(route)].append([partial(self._generate, route, one) for one in turns])
        earlier = len(self.failures)
        await self.in_turn(errands)
        for route, tickets in todos.items():
            failed = [failure for failure in self.failures[earlier:] if failure[0] == f"route {route}"]
            if len(failed) == len(tickets) > BATCH // 2:
                self._down[route] = failed[0]  # the rest would only wait for their timeouts

    async def _admitted(self, route: str, tickets: Tickets) -> Tickets:
        admitted, refused = {}, []
        refusals = await gathered(admit(route, ticket) for ticket in tickets.values())
        for query, refusal in zip(tickets, refusals, strict=True):
            if refusal is None:
                admitted[query] = tickets[query]
            elif query not in self.run.drafts[route]:
                refused.append(Finding(query, route=route, draft=Draft(error=refusal)))
        await self._add(refused)
        if route in self._down:
            self.failures += [self._down[route]] * len(admitted)
            return {}
        return admitted

    async def _generate(self, route: str, tickets: Tickets) -> None:
        """A local model decodes these tickets as one batch."""
        start, keys = time.perf_counter(), self._captured[route]
        drafts = await gathered(Drafting(ticket, route, keys).recorded() for ticket in tickets.values())
        kept = {
            query: draft
            for query, draft in zip(tickets, drafts, strict=True)
            if self.lasts(f"route {route}", draft.error, Unsupported)
        }
        findings = [Finding(query, route=route, draft=draft) for query, draft in kept.items()]
        try:
            await gathered(self._fill(one, keys, tickets) for one in findings)
        finally:  # the answers are paid for, whatever happens to their signals
            await self._store(findings, start)
        if twin := self._twins.get(route):
            findings = []
            for query, draft in kept.items():
                seconds = sum(self.run.seconds[query].get(unit, 0.0) for unit in (f"answer:{route}", rest_unit(route)))
                findings.append(Finding(query, {}, twin, twin_draft(draft, route), {f"answer:{twin}": seconds}))
            await gathered(self._fill(one, self._captured[twin], tickets) for one in findings)
            await self._add(findings)

    async def _store(self, findings: Sequence[Finding], start: float) -> None:
        """A batch is timed as a whole, so its seconds are shared out by cost, or evenly where all is free."""
        new = []  # (finding, unit, cost)
        for one in findings:
            work: dict[str, float] = {}
            for done in filter(None, [*one.readings.values(), one.draft]):
                work |= done.work
            new += [(one, unit, cost) for unit, cost in work.items() if unit not in self.run.seconds[one.query]]
        seconds, total = time.perf_counter() - start, sum(cost for _, _, cost in new)
        self.spent += total
        for one, unit, cost in new:
            one.seconds[unit] = round(seconds * (cost / total if total else 1 / len(new)), 6)
        await self._add(findings)

    async def _add(self, findings: Sequence[Finding]) -> None:
        if findings:
            await in_thread(self.run.add, findings)  # it waits for the disk
