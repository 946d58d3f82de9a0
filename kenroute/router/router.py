"""The Python front door."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

from kenroute.calls import Call, CancelEvent
from kenroute.cascades.live import drive
from kenroute.cascades.needs import Draft
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.ticket import Batch
from kenroute.concurrency import blocking, gathered, running_loop, shared_loop
from kenroute.errors import InputError, KenrouteError
from kenroute.measures.workbench import Stock, Supplied, Workbench
from kenroute.messages.queries import Query, parse_query, parse_settings
from kenroute.models.loading.compute import dismiss_callers_team
from kenroute.policies.schema import Policy
from kenroute.records import Decision, Result
from kenroute.router.events import AnswerStream, Events
from kenroute.router.opening import open_policy, with_models, with_retriever
from kenroute.router.operations.failing import Failing
from kenroute.router.operations.operator import Operator
from kenroute.router.operations.requests import Ended, Ending, Observer
from kenroute.router.plans import Plans
from kenroute.router.resources import Resources
from kenroute.router.results import outcome_of
from kenroute.router.warmth import Visit, Warmth
from kenroute.storage import PathLike

Question = str | Sequence[Any] | Query  # a question, or chat messages
Documents = Sequence[Any] | None  # strings, {"text": ...} mappings or LangChain documents
BATCH = 64
CLOSING_SECONDS = 30.0  # for comparisons that are still under way
_SETTLING_SECONDS = 2.0


class Router:
    """Routes queries by a policy. Safe to share between threads, whose queries are then batched together.

    `policy` is a YAML file, a ready policy's name, a Policy, or None for the default. The default takes `local`, a
    Hugging Face name or a GGUF file, and `escalate_to`, a LangChain chat model or a name such as gpt-5.5.
    `docs` is a file or folder to index and answer from first, and `retriever` a LangChain retriever in its place.
    `models` and `retrievers` replace a policy's, by name, with LangChain objects.
    `timeout` replaces limits.deadline_seconds, and `max_retries` each URL model's retries; neither changes the
    policy's hash. Models load on first use. The `settings` of a call are OpenAI's: max_tokens, temperature, top_p,
    seed, stop, frequency_penalty, presence_penalty, tools, tool_choice, parallel_tool_calls and response_format.
    `route` pins a query to the route of that name, whose `when` and `verify` are then not tested.
    """

    def __init__(
        self,
        policy: Policy | PathLike | None = None,
        *,
        local: PathLike | None = None,
        escalate_to: Any = None,
        retriever: Any = None,
        models: Supplied = None,
        retrievers: Supplied = None,
        docs: PathLike | Sequence[PathLike] | None = None,
        timeout: float | None = None,
        max_retries: int | None = None,
        _observers: Sequence[Observer] = (),
        _budget: Callable[[Policy], Budget] = Budget.of,
        _warmth: Warmth | None = None,
        _pack_weights: bool = True,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InputError(f"timeout is {timeout!r}; give a number of seconds above 0")
        if max_retries is not None and max_retries not in range(11):
            raise InputError(f"max_retries is {max_retries!r}; give a whole number from 0 to 10")
        if retriever is not None and (docs or retrievers):
            raise InputError("give your documents in one way: as retriever, retrievers or docs")
        policy, models = with_models(policy, models, local, escalate_to)
        self._policy, self._notices = open_policy(policy, models, retrievers, docs)
        if retriever is not None:
            self._policy, retrievers = with_retriever(self._policy, retriever)
        stock = Stock(models, retrievers, pack_weights=_pack_weights, max_retries=max_retries)
        timeout = timeout or self.policy.limits.deadline_seconds or math.inf
        self._resources = Resources(stock, _budget(self.policy), timeout, _warmth or Warmth())
        self._bench = Workbench(self.policy, stock)
        self._plans = Plans(self._bench)
        for route in self.policy.all_routes:
            if not self.policy.in_process(route.model):
                self._bench.backend(route.model)  # what it lacks is said now, not at the first query
        self._operator = Operator(self._plans, self._resources, _observers)
        self._failing = Failing()
        self._drift = self._operator.drift
        self._has_callers_models = bool(models)
        self._serving: dict[Any, Call] = {}  # by task

    @classmethod
    def from_yaml(cls, path: PathLike, **options: Any) -> Self:
        """The same as `Router(path, ...)`."""
        return cls(path, **options)

    @property
    def policy(self) -> Policy:
        return self._policy

    def events(
        self,
        query: Question,
        documents: Documents = None,
        *,
        stream: bool = True,
        decide_only: bool = False,
        route: str | None = None,
        **settings: Any,
    ) -> Events:
        """Pieces of text, then each ToolCall, then the Result; with `decide_only`, just a Decision.

        Without `stream`, the text comes whole, so a model that fails halfway can still give way to the next route.
        """
        return self._events(query, documents, settings, route, stream=stream, decide_only=decide_only)

    def ask(self, query: Question, documents: Documents = None, *, route: str | None = None, **settings: Any) -> Result:
        """Answer, or abstain. Raises KenrouteError for bad input, and when a failure left no answer."""
        return _last(self._events(query, documents, settings, route))

    def decide(self, query: Question, documents: Documents = None, **settings: Any) -> Decision:
        """The first route whose `when` holds. Generates nothing."""
        return _last(self._events(query, documents, settings, decide_only=True))

    def stream(
        self, query: Question, documents: Documents = None, *, route: str | None = None, **settings: Any
    ) -> AnswerStream:
        """The answer's text, piece by piece. A route with `verify` gives none until its answer has passed."""
        events = self._events(query, documents, settings, route, stream=True)
        # In async code, only the way of reading tells whether a LangChain model can run on the caller's loop.
        return AnswerStream(events, at_once=not (self._has_callers_models and running_loop()))

    async def aask(
        self, query: Question, documents: Documents = None, *, route: str | None = None, **settings: Any
    ) -> Result:
        """`ask` for async code. Cancelling it stops the model."""
        return await _alast(self._events(query, documents, settings, route))

    async def adecide(self, query: Question, documents: Documents = None, **settings: Any) -> Decision:
        """`decide` for async code."""
        return await _alast(self._events(query, documents, settings, decide_only=True))

    def ask_many(self, queries: Iterable[Question], **settings: Any) -> list[Result | KenrouteError]:
        """Many at a time, each under its own deadline. A query that fails gives its error in its place."""
        return self._many(queries, settings, decide_only=False)

    def decide_many(self, queries: Iterable[Question], **settings: Any) -> list[Decision | KenrouteError]:
        """`decide` for many queries, as `ask_many` is."""
        return self._many(queries, settings, decide_only=True)

    def feedback(self, request_id: str, score: float) -> None:
        """Grade an answer, from 0 for wrong to 1 for right. It goes into the decision log, where `tune` finds it."""
        self._operator.rate(request_id, score)

    def load(self) -> None:
        """Load every model and index now, so that no query waits for one."""
        self._resources.load(self._plans.own)

    def close(self, patience: float = CLOSING_SECONDS) -> None:
        """Wait up to `patience` seconds for audits that are under way, then release connections and weights."""
        if running_loop() is not shared_loop():
            blocking(self._let_cancelled_end())
        self._operator.background.finish(patience)
        self._resources.stock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _events(
        self,
        query: Question,
        documents: Documents,
        settings: Mapping[str, Any],
        route: str | None = None,
        stream: bool = False,
        decide_only: bool = False,
    ) -> Events:
        parsed = parse_query(query, documents, **settings)
        if route is not None and all(one.name != route for one in self.policy.answering):
            raise InputError(self.policy.why_not_answering(str(route)))
        dismiss_callers_team()
        return Events(
            partial(self._serve, parsed, {}, decide_only, route), stream=stream, pieces=parsed.native is not None
        )

    async def _serve(
        self, query: Query | KenrouteError, batch: Batch, decide_only: bool, pinned: str | None, call: Call
    ) -> Ending:
        if isinstance(query, KenrouteError):
            return query
        started, task = call.clock.now(), asyncio.current_task()
        only = pinned if pinned or decide_only else self.policy.operations.shadow
        self._serving[task] = call
        outcome: Ending
        drafts: Mapping[str, Draft] = {}
        account = None
        try:
            plan = await self._plans.for_query(query, only, bool(pinned))
            ticket = self._resources.ticket(plan, query, call, batch, not decide_only)
            visit = Visit(self._resources.warmth, plan, ticket.query)
            account = ticket.account
            walk = await drive(plan, ticket, stay=await visit.begin())
            drafts = walk.drafts
            await visit.end(walk)
            if self._drift and not only:
                self._drift.see(query, walk.predicted)
            outcome = outcome_of(walk, ticket, started, self.policy.hash, self._notices)
            self._failing.see(walk)
            if call.on_piece and walk.route and not decide_only:
                for piece in ticket.answered[walk.route.name].generation.pieces:
                    call.on_piece(piece)
        except KenrouteError as error:
            outcome = error
        finally:
            del self._serving[task]
        seconds = call.clock.now() - started
        return self._operator.finish(
            Ended(call.id, query, outcome, self.policy, seconds, decide_only, bool(pinned), drafts, account)
        )

    async def _let_cancelled_end(self) -> None:
        """A request that was cancelled still settles its bill and writes its line."""
        if ending := [task for task, call in self._serving.items() if call.cancel.is_set()]:
            await asyncio.wait(ending, timeout=_SETTLING_SECONDS)

    def _many(self, queries: Iterable[Question], settings: Mapping[str, Any], *, decide_only: bool) -> list[Any]:
        if isinstance(queries, str):
            raise InputError("give a list of queries, not one string; for one query use ask or decide")
        parse_settings(settings)
        dismiss_callers_team()
        outcomes: list[Ending] = []
        remaining, cancel = iter(queries), CancelEvent()
        batch: Batch = {}
        try:
            while rows := [checked(query, None, settings) for query in islice(remaining, BATCH)]:
                work = (self._serve(row, batch, decide_only, None, Call(cancel=cancel, in_batch=True)) for row in rows)
                outcomes += blocking(gathered(work))
        finally:
            cancel.set()  # after an interrupt, nobody wants the rest
        return outcomes


def checked(query: object, documents: object, settings: Mapping[str, Any]) -> Query | KenrouteError:
    if isinstance(query, KenrouteError):  # a row of a file that could not be read
        return query
    try:
        return parse_query(query, documents, **settings)
    except KenrouteError as error:
        return error


def _last(events: Events) -> Any:
    return list(events)[-1]


async def _alast(events: Events) -> Any:
    return [event async for event in events][-1]
