"""The frozen records that pass between layers and reach the caller."""

import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Action = Literal["answer", "retrieve", "escalate", "abstain"]
Outcome = Literal["skipped", "rejected", "failed", "accepted"]
Json = dict[str, Any]  # an object, as it is parsed or will be written


def filled(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value}


def distinct(items: Iterable[T]) -> tuple[T, ...]:
    """Each once, in the order in which they first come."""
    return tuple(dict.fromkeys(items))


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parsed(text: str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_json(text: str) -> bool:
    """Whether it is an object or an array, which is meant for a program."""
    return isinstance(parsed(text.strip().removeprefix("```json").strip("`")), dict | list)


def not_null(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: Mapping[str, Any], names: Container[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


@dataclass(frozen=True)
class Passage:
    """A piece of a document. `score` is its cosine with the query."""

    text: str
    source: str = ""  # the file, or the caller's name for the document
    id: str = ""
    title: str = ""  # the headings above it, joined by " > "
    page: int | None = None  # from 1, in a PDF
    score: float = 0.0
    slide: int | None = None  # from 1
    sheet: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)  # a caller's document's own, such as its url

    @property
    def place(self) -> str:
        """Where a reader finds it, such as "manuals/pump.pdf, page 3"."""
        parts = {"page": self.page, "slide": self.slide, "sheet": self.sheet}
        return ", ".join(filter(None, [self.source, *(f"{name} {value}" for name, value in parts.items() if value)]))

    @property
    def shown(self) -> str:
        """What a model reads: the file's name and the headings, which often alone name the subject, then the text."""
        outer, _, last = self.title.rpartition(" > ")
        title = outer if self.text.startswith(f"{last}: ") else self.title  # a definition opens with its term
        text = f"{title}: {self.text}" if title else self.text
        unnamed = re.fullmatch(r"(document \d+)?", self.place)
        return text if unnamed else f"[{self.place}] {text}"


@dataclass(frozen=True)
class Citation:
    """One sentence of an answer, `answer[start:end]`, and where it comes from. An unsupported one names no place."""

    text: str
    start: int
    end: int
    supported: bool
    support: float  # from 0 to 1
    passage: int | None = None  # the index in the result's `sources`
    source: str = ""
    page: int | None = None
    quote: str = ""  # the passage's own words


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, as the model wrote it; for a custom tool, free text
    type: str = "function"  # or custom
    extra: Json = field(default_factory=dict, hash=False)  # the provider's own fields, to be sent back

    def to_openai(self) -> Json:
        body = {"name": self.name, "input" if self.type == "custom" else "arguments": self.arguments}
        return {**self.extra, "id": self.id, "type": self.type, self.type: body}


@dataclass(frozen=True)
class Usage:
    """The first two count every token. The others say how many of those were of a special kind."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # of the input: read from a provider's cache
    cache_write_tokens: int = 0  # of the input: written to it
    reasoning_tokens: int = 0  # of the output
    reported_cost: float | None = None  # in dollars, where the provider itself said what all these tokens cost

    def __add__(self, other: "Usage") -> "Usage":
        counts = {name: n + getattr(other, name) for name, n in vars(self).items() if name.endswith("_tokens")}
        costs: list[Any] = [one.reported_cost for one in (self, other) if one != Usage()]
        return Usage(**counts, reported_cost=sum(costs) if costs and None not in costs else None)


@dataclass(frozen=True)
class Cost:
    """`parts` splits the total by unit of work: the probe, retrieval, each draft, each check."""

    total: float
    unit: str
    seconds: float
    parts: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """What became of one route."""

    route: str
    outcome: Outcome
    reason: str
    signals: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The route that a query takes, and why. `route` is None on abstention."""

    action: Action
    route: str | None
    signals: Mapping[str, float]
    steps: tuple[Step, ...]
    warnings: tuple[str, ...]
    cost: Cost
    request_id: str = ""
    policy_hash: str = ""

    def to_dict(self) -> Json:
        """The record as plain JSON values."""
        return json.loads(json.dumps(self, default=vars))  # `asdict` would first copy every value


@dataclass(frozen=True, kw_only=True)
class Result(Decision):
    """An answer, or the abstention message. `verified` is None where the route has no `verify`."""

    answer: str
    verified: bool | None
    caveat: str = ""  # the end of `answer`, where the policy has added a line on how far to trust it
    sources: tuple[Passage, ...] = ()
    citations: tuple[Citation, ...] = ()  # where the route's `verify` read `passage_support`
    finish_reason: str = "stop"  # or length, tool_calls, content_filter
    tool_calls: tuple[ToolCall, ...] = ()
    model: str | None = None
    thinking: str = ""  # what the model showed of its reasoning; never part of `answer`
    refusal: str | None = None  # the answer again, where the model marked it as a refusal
    logprobs: Json | None = None  # a remote model's, in OpenAI's form, if extra_body asked for them
    # The provider's own fields on its message, such as reasoning_content. Send them back with that turn.
    state: Json = field(default_factory=dict)
    usage: Usage = Usage()  # of every draft, the rejected ones too
    answer_usage: Usage = Usage()  # of the one that was served
    certificate: Mapping[str, Any] | None = None  # the policy's error guarantee, where it covers this query
    checked_tokens: int | None = None  # of the answer, that `verify` saw: all, or the first under `verify_after`

    @property
    def said(self) -> str:
        """The model's own text: `answer` without the caveat."""
        return self.answer.removesuffix(self.caveat)
