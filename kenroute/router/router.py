"""The Python front door."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Self

from kenroute.calls import Call
from kenroute.errors import InputError, KenrouteError
from kenroute.queries import Query, parse_query, parse_settings
from kenroute.records import Decision, Result
from kenroute.router.operations.operator import Operator
from kenroute.router.pipeline import PathLike, Pipeline
from kenroute.router.streaming import AnswerStream, awaited

Input = str | Sequence[Any]  # a question, or chat messages
Documents = Sequence[Any] | None  # strings, {"text": ...} mappings or LangChain documents
BATCH = 64


class Router:
    """Routes queries by a policy. Safe to share between threads, whose queries are then batched together.

    `policy` is a YAML file, a ready policy's name, or None for the default. `models` and `retrievers` replace the
    policy's, by name, with LangChain objects. `docs` is a file or folder to index and answer from first.
    Models load on first use. The `settings` of a call are OpenAI's: max_tokens, temperature, top_p, seed, stop,
    frequency_penalty, presence_penalty, tools, tool_choice, parallel_tool_calls and response_format.
    """

    def __init__(
        self,
        policy: PathLike | None = None,
        *,
        models: Mapping[str, Any] | None = None,
        retrievers: Mapping[str, Any] | None = None,
        docs: PathLike | Sequence[PathLike] | None = None,
    ) -> None:
        self._operator = Operator(Pipeline.open(policy, models=models, retrievers=retrievers, docs=docs))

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

    def ask(self, query: Input, documents: Documents = None, **settings: Any) -> Result:
        """Answer, or abstain. Raises KenrouteError for bad input, and when a failure left no answer."""
        return self._one(parse_query(query, documents, **settings), Call())

    def decide(self, query: Input, documents: Documents = None, **settings: Any) -> Decision:
        """The first route whose `when` holds. Generates nothing."""
        return self._one(parse_query(query, documents, **settings), Call(), decide_only=True)

    def ask_many(self, queries: Iterable[Input], **settings: Any) -> list[Result | KenrouteError]:
        """In batches, and in order. A query that fails gives its error in its place."""
        return self._many(queries, settings, decide_only=False)

    def decide_many(self, queries: Iterable[Input], **settings: Any) -> list[Decision | KenrouteError]:
        return self._many(queries, settings, decide_only=True)

    def stream(self, query: Input, documents: Documents = None, **settings: Any) -> AnswerStream:
        parsed = parse_query(query, documents, **settings)
        return AnswerStream(lambda call: self._one(parsed, call))

    async def aask(self, query: Input, documents: Documents = None, **settings: Any) -> Result:
        """Cancelling it stops the decoding."""
        parsed = parse_query(query, documents, **settings)
        return await awaited(lambda call: self._one(parsed, call))

    async def adecide(self, query: Input, documents: Documents = None, **settings: Any) -> Decision:
        parsed = parse_query(query, documents, **settings)
        return await awaited(lambda call: self._one(parsed, call, decide_only=True))

    def load(self) -> None:
        """Load every model and index now, so that no query waits for one."""
        self._operator.pipeline.load()

    def close(self) -> None:
        self._operator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _one(self, query: Query, call: Call, *, decide_only: bool = False) -> Any:
        (outcome,) = self._operator.run([query], [call], decide_only=decide_only)
        if isinstance(outcome, KenrouteError):
            raise outcome
        return outcome

    def _many(self, queries: Iterable[Input], settings: Mapping[str, Any], *, decide_only: bool) -> list[Any]:
        if isinstance(queries, str):
            raise InputError("give a list of queries, not one string; for one query use ask or decide")
        parse_settings(settings)
        outcomes: list[Any] = []
        remaining = iter(queries)
        while batch := list(islice(remaining, BATCH)):
            outcomes += run_batch(self._operator, [checked(q, None, settings) for q in batch], decide_only=decide_only)
        return outcomes


def checked(query: object, documents: object, settings: Mapping[str, Any]) -> Query | KenrouteError:
    try:
        return parse_query(query, documents, **settings)
    except KenrouteError as error:
        return error


def run_batch(
    operator: Operator, rows: Sequence[Query | KenrouteError], *, decide_only: bool
) -> list[Decision | KenrouteError]:
    queries = [row for row in rows if isinstance(row, Query)]
    outcomes = iter(operator.run(queries, [Call() for _ in queries], decide_only=decide_only))
    return [next(outcomes) if isinstance(row, Query) else row for row in rows]
