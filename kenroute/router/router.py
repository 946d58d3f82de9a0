"""The Python front door."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

from kenroute.calls import Call, CancelEvent
from kenroute.cascades.batching import Batch
from kenroute.concurrency import blocking, running_loop
from kenroute.errors import InputError, KenrouteError
from kenroute.messages.queries import Query, parse_query, parse_settings
from kenroute.policies.schema import Policy
from kenroute.records import Decision, Result
from kenroute.router.events import AnswerStream, Events
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.operations.operator import CLOSING_SECONDS, Observer, Operator
from kenroute.router.pipeline import PathLike, Pipeline

Input = str | Sequence[Any] | Query  # a question, or chat messages
Documents = Sequence[Any] | None  # strings, {"text": ...} mappings or LangChain documents
BATCH = 64


class Router:
    """Routes queries by a policy. Safe to share between threads, whose queries are then batched together.

    `policy` is a YAML file, a ready policy's name, a Policy, or None for the default. `models` and `retrievers` replace
    the policy's, by name, with LangChain objects. `docs` is a file or folder to index and answer from first.
    `timeout` replaces limits.deadline_seconds, and `max_retries` each URL model's retries; neither changes the
    policy's hash. Models load on first use. The `settings` of a call are OpenAI's: max_tokens, temperature, top_p,
    seed, stop, frequency_penalty, presence_penalty, tools, tool_choice, parallel_tool_calls and response_format.
    `route` pins a query to the route of that name, whose `when` and `verify` are then not tested.
    """

    def __init__(
        self,
        policy: Policy | PathLike | None = None,
        *,
        models: Mapping[str, Any] | None = None,
        retrievers: Mapping[str, Any] | None = None,
        docs: PathLike | Sequence[PathLike] | None = None,
        timeout: float | None = None,
        max_retries: int | None = None,
        _observer: Observer | None = None,
        _pack_weights: bool = True,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InputError(f"timeout is {timeout!r}; give a number of seconds above 0")
        if max_retries is not None and max_retries not in range(11):
            raise InputError(f"max_retries is {max_retries!r}; give a whole number from 0 to 10")
        pipeline = Pipeline.open(
            policy,
            models=models,
            retrievers=retrievers,
            docs=docs,
            timeout=timeout,
            max_retries=max_retries,
            pack_weights=_pack_weights,
        )
        self._operator = Operator(pipeline, _observer)
        self._has_callers_models = bool(models)

    @classmethod
    def from_yaml(
        cls,
        path: PathLike,
        *,
        models: Mapping[str, Any] | None = None,
        retrievers: Mapping[str, Any] | None = None,
        docs: PathLike | Sequence[PathLike] | None = None,
    ) -> Self:
        return cls(path, models=models, retrievers=retrievers, docs=docs)

    @property
    def policy(self) -> Policy:
        return self._operator.pipeline.policy

    @property
    def _drift(self) -> DriftWatch | None:
        return self._operator.drift

    def events(
        self,
        query: Input,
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
        parsed = parse_query(query, documents, **settings)
        pinned = None if route is None else self._operator.pinned(route)
        return Events(partial(self._serve, parsed, decide_only, pinned), stream=stream)

    def ask(self, query: Input, documents: Documents = None, *, route: str | None = None, **settings: Any) -> Result:
        """Answer, or abstain. Raises KenrouteError for bad input, and when a failure left no answer."""
        return _last(self.events(parse_query(query, documents, **settings), stream=False, route=route))

    def decide(self, query: Input, documents: Documents = None, **settings: Any) -> Decision:
        """The first route whose `when` holds. Generates nothing."""
        return _last(self.events(parse_query(query, documents, **settings), decide_only=True))

    def stream(
        self, query: Input, documents: Documents = None, *, route: str | None = None, **settings: Any
    ) -> AnswerStream:
        """The answer's text, piece by piece. A route with `verify` gives none until its answer has passed."""
        events = self.events(parse_query(query, documents, **settings), route=route)
        # In async code, only the way of reading tells whether a LangChain model can run on the caller's loop.
        return AnswerStream(events, at_once=not (self._has_callers_models and running_loop()))

    async def aask(
        self, query: Input, documents: Documents = None, *, route: str | None = None, **settings: Any
    ) -> Result:
        """`ask` for async code. Cancelling it stops the model."""
        return await _alast(self.events(parse_query(query, documents, **settings), stream=False, route=route))

    async def adecide(self, query: Input, documents: Documents = None, **settings: Any) -> Decision:
        """`decide` for async code."""
        return await _alast(self.events(parse_query(query, documents, **settings), decide_only=True))

    def ask_many(self, queries: Iterable[Input], **settings: Any) -> list[Result | KenrouteError]:
        """Many at a time, each under its own deadline. A query that fails gives its error in its place."""
        return self._many(queries, settings, decide_only=False)

    def decide_many(self, queries: Iterable[Input], **settings: Any) -> list[Decision | KenrouteError]:
        """`decide` for many queries, as `ask_many` is."""
        return self._many(queries, settings, decide_only=True)

    def load(self) -> None:
        """Load every model and index now, so that no query waits for one."""
        self._operator.pipeline.load()

    def close(self, patience: float = CLOSING_SECONDS) -> None:
        """Wait up to `patience` seconds for audits that are under way, then release connections and weights."""
        self._operator.close(patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _serve(self, query: Query, decide_only: bool, pinned: Pipeline | None, call: Call) -> Decision:
        outcome = await self._operator.serve(query, call, Batch(), decide_only=decide_only, pinned=pinned)
        if isinstance(outcome, KenrouteError):
            raise outcome
        return outcome

    def _many(self, queries: Iterable[Input], settings: Mapping[str, Any], *, decide_only: bool) -> list[Any]:
        if isinstance(queries, str):
            raise InputError("give a list of queries, not one string; for one query use ask or decide")
        parse_settings(settings)
        outcomes: list[Any] = []
        remaining, cancel = iter(queries), CancelEvent()
        try:
            while rows := [checked(query, None, settings) for query in islice(remaining, BATCH)]:
                outcomes += blocking(self._serve_batch(rows, cancel, decide_only))
        finally:
            cancel.set()  # after an interrupt, nobody wants the rest
        return outcomes

    async def _serve_batch(
        self, rows: Sequence[Query | KenrouteError], cancel: CancelEvent, decide_only: bool
    ) -> list[Decision | KenrouteError]:
        batch = Batch()

        async def serve(row: Query | KenrouteError) -> Decision | KenrouteError:
            if isinstance(row, KenrouteError):
                return row
            return await self._operator.serve(row, Call(cancel=cancel, in_batch=True), batch, decide_only=decide_only)

        return await asyncio.gather(*map(serve, rows))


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
