"""What every wire format provides."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from kenroute.messages.bodies import decoded, encoded
from kenroute.messages.fields import Fields, Gaps
from kenroute.messages.native import Native, Passed, Piece, Thought
from kenroute.messages.queries import Query, parse_query
from kenroute.records import Citation, Json, Result, not_null, without
from kenroute.serving.apis.stored import Stored
from kenroute.serving.failures import HttpError

MODEL = "kenroute"
Frames = Iterator[bytes]
_COMMON = ("model", "stream", "documents", "temperature", "top_p")


class Wire(ABC):
    """One request in one API's format: `read` makes it a query, and the other methods write its reply."""

    path: ClassVar[str]
    name: ClassVar[str]  # in the metrics
    id_header: ClassVar[str] = "x-request-id"
    passed_headers: ClassVar[tuple[str, ...]] = ()  # to a model of this API
    decide_only: ClassVar[bool] = False
    known: ClassVar[tuple[str, ...]]  # the fields that are not passed on as they are
    refused: ClassVar[Mapping[str, tuple[Any, str]]]  # by field: the value that asks for nothing, and what to do
    query: Query
    request_id = ""  # set once the router has the query
    has_text = False  # whether the stream has sent any
    is_relaying = False  # a provider's events, in place of our own
    passed: Json | None = None  # the reply of a model that speaks this API
    sharing: Callable[[], None] | None = None  # stores the reply for other replicas

    def __init__(self, raw: bytes, stored: Stored, caller: str, headers: Mapping[str, str]) -> None:
        """`caller` is the client's address."""
        self.gaps = Gaps()
        self.body = Fields(decoded(raw), gaps=self.gaps)
        self._headers = {name: headers[name] for name in self.passed_headers if name in headers}
        self.stored, self.caller = stored, caller
        self.created = int(time.time())
        self.stream = bool(self.body.get("stream", bool)) and not self.decide_only
        self.model = self.body.get("model", str) or MODEL
        self.warnings: list[str] = []
        self.others = self.body.without(*_COMMON, *self.known, *self.refused)
        for name, value in self.body.only(*self.refused).items():
            harmless, advice = self.refused[name]
            if value != harmless:
                raise self.body.error(f"this value is not supported; {advice}", name)

    def named_bytes(self) -> int:
        """How much the request names, rather than holds."""
        return 0

    def read(self) -> Self:
        temperature = self.body.get("temperature", int, float)
        if not 0 <= (temperature or 0) <= 2:
            raise self.body.error("give a number from 0 to 2", "temperature")
        query = parse_query(
            self.messages() or [("user", what) for what in self.gaps.uncarried],
            **self.settings(),
            **self.body.only("documents"),
            temperature=temperature,
            top_p=self.body.get("top_p", int, float),
            extra_body=self.others,
        )
        native = Native(
            "chat" if self.decide_only else self.name,
            self.as_sent(),
            self._headers,
            self.gaps,
            query.messages,
            query.settings,
        )
        self.query = replace(query, native=native)
        return self

    def as_sent(self) -> Json:
        """The body for a model of this API. Empty if it cannot go as it is."""
        return without(self.body.given, ["documents"])

    def at_once(self) -> Json | None:
        """The reply, where it needs no model."""
        return None

    def piece(self, piece: Piece) -> list[bytes]:
        if isinstance(piece, Thought):
            return [] if self.has_text else list(self.thought(piece))
        if isinstance(piece, Passed):
            self.passed = piece.body
            return []
        self.is_relaying = True
        return [frame for one in piece.events for frame in self.relayed(one)]

    @abstractmethod
    def thought(self, thought: Thought) -> Frames: ...

    def relayed(self, given: Json) -> Frames:
        yield named_event(given["type"], given)

    @abstractmethod
    def messages(self) -> list[Any]:
        """The conversation, in the form of chat completions."""

    @abstractmethod
    def settings(self) -> Json:
        """Those that this format spells in its own way."""

    @abstractmethod
    def whole(self, result: Result) -> Json:
        """The reply, when it is not streamed."""

    @abstractmethod
    def opening(self) -> Frames:
        """A stream's first events. Which model answers is not known yet, so they name the router."""

    @abstractmethod
    def text(self, text: str) -> Frames: ...

    @abstractmethod
    def closing(self, result: Result, rest: str) -> Frames:
        """The text that has not been sent, the tool calls, the usage and the end."""

    def keep_alive(self) -> Frames:
        yield b": keep-alive\n\n"

    def failed(self, error: HttpError) -> Frames:
        """The end of a stream that has already begun."""
        yield event(error.body())

    @staticmethod
    def error_body(error: HttpError) -> Json:
        return error.body()

    def refuses(self, result: Result) -> bool:
        """An abstention counts where the caller would parse it: as content, it would fail as broken JSON."""
        return bool(result.refusal or (result.route is None and self.query.settings.response_format))

    def report(self, result: Result) -> Result:
        """The reply's `kenroute` field, less the bulky parts that have a place of their own in every format."""
        warnings = result.warnings if self.passed is not None else (*result.warnings, *self.warnings)
        return replace(result, warnings=warnings, state={}, logprobs=None)


def cited(result: Result) -> Iterator[tuple[Citation, str]]:
    """Each with its place. No format's own field can say "unsupported"; `kenroute.citations` lists those too."""
    for citation in result.citations:
        if citation.passage is not None:
            yield citation, result.sources[citation.passage].place


def openai_usage(result: Result, read: str, written: str) -> Json:
    """OpenAI's two APIs differ only in what they call the tokens that were read and written."""
    used = result.answer_usage
    return {
        read: used.input_tokens,
        written: used.output_tokens,
        "total_tokens": used.input_tokens + used.output_tokens,
        f"{read}_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": used.cache_write_tokens},
        f"{written}_details": {"reasoning_tokens": used.reasoning_tokens},
    }


def with_cost(usage: Json, result: Result, own: Any = None) -> Json:
    """`cost` is that of every draft, where LiteLLM and OpenRouter's clients look. `own` is the provider's block."""
    cost = result.cost.total if result.cost.unit == "usd" else result.usage.reported_cost
    return (usage | own if isinstance(own, dict) else usage) | not_null({"cost": cost})


def event(body: Json) -> bytes:
    return b"data: %s\n\n" % encoded(body)


def named_event(kind: str, body: Json | None = None, /, **fields: Any) -> bytes:
    return b"event: %s\n" % "".join(kind.split()).encode(errors="replace") + event(body or {"type": kind, **fields})
