"""A caller's input, checked and put in one form."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from kenroute.errors import InputError, known, unknown
from kenroute.messages.fields import text_part
from kenroute.messages.native import Native
from kenroute.records import Json, Passage, ToolCall, without
from kenroute.textfiles import whole

MAX_CHARACTERS = 2_000_000
MAX_LISTED = 10_000  # messages, tools, documents or stop words
ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"developer": "system", "human": "user", "ai": "assistant", "function": "tool"}
# The SDKs add these to the messages and calls that they return, and a caller sends them back unawares.
SDK_KEYS = {"parsed", "parsed_arguments", "index", "annotations"}
_MESSAGE_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", *SDK_KEYS}
_CALL_KEYS = {"id", "type", "function", "custom", *SDK_KEYS}
# Reading a reply and keeping the spend caps depend on these.
RESERVED_FIELDS = ("model", "messages", "stream", "n", "max_tokens", "max_completion_tokens", "max_output_tokens")
# Request fields that cannot change what the answer says.
BOOKKEEPING_FIELDS = (
    *("user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "client_metadata"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
)


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    text: str
    media: tuple[Json, ...] = ()  # content parts other than text, in OpenAI's form
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    parts: tuple[Json, ...] = field(default=(), hash=False)  # all of them in order, if it came as a list
    # Its other fields as they came: a provider's state, a refusal, or a role that has no name of its own here.
    extra: Json = field(default_factory=dict, hash=False)

    def to_openai(self) -> Json:
        message: Json = {"role": self.role, **self.extra, "content": self._content()}
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.name:
            message["name"] = self.name
        return message

    def _content(self) -> str | list[Json] | None:
        if not (self.parts or self.media):
            says_more = self.tool_calls or self.extra.keys() & {"refusal", "function_call", "audio"}
            return self.extra.get("content") if says_more and not self.text else self.text
        # A policy may have put passages or its system prompt around the caller's text.
        said = _text_of(self.parts)
        before, found, after = self.text.rpartition(said) if said else (self.text, "", "")
        if said and not found:
            return [text_part(self.text), *self.media]
        parts = list(self.parts or self.media)
        if before:
            parts.insert(0, text_part(before))
        if after:
            parts.append(text_part(after))
        return parts


Turns = tuple[Message, ...]


@dataclass(frozen=True)
class Settings:
    """The caller's generation settings. None leaves the choice to the policy."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: tuple[str, ...] = ()
    tools: tuple[Json, ...] = ()  # in OpenAI's form, like the next three
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    extra_body: Json | None = None  # any other request fields, which a remote model gets as they are
    responses_body: Json | None = None  # the same, for a model that is called through the Responses API

    def given(self) -> Json:
        return {name: value for name, value in vars(self).items() if value not in (None, ())}

    @property
    def has_form(self) -> bool:
        """Whether a reply that starts well may still turn out not to be as asked."""
        return bool(self.tools or self.response_format)

    @property
    def is_structured(self) -> bool:
        """Whether the reply may be a tool call, or must be JSON."""
        return bool(self.response_format or (self.tools and self.tool_choice != "none"))


@dataclass(frozen=True)
class Query:
    messages: Turns
    settings: Settings = Settings()
    documents: tuple[Passage, ...] | None = None  # passages that the caller has already retrieved
    native: Native | None = field(default=None, compare=False, repr=False)

    @property
    def turn(self) -> int:
        """The index of the last human request, which is what gets routed. With none, the last system message's."""
        last = {message.role: index for index, message in enumerate(self.messages)}
        return last.get("user", last.get("system", len(self.messages) - 1))

    @property
    def question(self) -> str:
        return self.messages[self.turn].text

    @property
    def history(self) -> Turns:
        """What the human and the assistant said before the question, as text."""
        earlier = self.messages[: self.turn]
        return tuple(Message(m.role, m.text) for m in earlier if m.role in ("user", "assistant") and m.text)


def parse_query(query: object, documents: object = None, **settings: Any) -> Query:
    """Read a string, OpenAI-style messages, (role, text) pairs or LangChain messages."""
    if isinstance(query, Query):
        return query
    if isinstance(query, str):
        query = [{"role": "user", "content": query}]
    if not isinstance(query, list | tuple):
        raise InputError(f"a query is a string or a list of chat messages, not {type(query).__name__}")
    messages = tuple(map(_message, _as_chat(_within_limit(query, "messages"))))
    passages = None if documents is None else parse_documents(documents)
    size = sum(len(m.text) for m in messages) + sum(len(p.text) for p in passages or ())
    if size > MAX_CHARACTERS:
        raise InputError(f"the query has {size:,} characters; the limit is {MAX_CHARACTERS:,}. Index long documents")
    if not messages:
        raise InputError("the query has no user message; add one")
    if not any(m.text.strip(" \t\r\n\u200b\ufeff").strip() or m.media for m in messages[Query(messages).turn :]):
        raise InputError("the query is empty; give a question")
    return Query(messages, parse_settings(settings), passages)


def parse_documents(documents: object) -> tuple[Passage, ...]:
    """Read strings, {"text": ...} mappings, passages or LangChain documents."""
    if not isinstance(documents, list | tuple):
        raise InputError(f"documents is a list of passages, not {type(documents).__name__}; wrap it in a list")
    passages = []
    for number, raw in enumerate(_within_limit(documents, "documents"), 1):
        if isinstance(raw, Passage):
            raw = vars(raw)
        elif isinstance(raw, str):
            raw = {"text": raw}
        elif hasattr(raw, "page_content"):
            own = raw.metadata
            raw = {**own, "text": raw.page_content, "id": raw.id or own.get("id"), "metadata": own}
        if not isinstance(raw, Mapping) or not isinstance(raw.get("text"), str):
            raise InputError(f"document {number} has no text; give a string, a mapping with 'text' or a Document")
        if raw["text"].strip():
            passages.append(_passage({**raw, "source": raw.get("source") or f"document {number}"}))
    return tuple(passages)


def _passage(document: Json) -> Passage:
    fields: Json = {"metadata": _metadata(document)}
    for name in ("text", "source", "id", "title", "sheet"):
        fields[name] = whole(str(document.get(name) or ""))
    for name in ("page", "slide"):
        if isinstance(document.get(name), int):
            fields[name] = document[name]
    return Passage(**fields)


def _metadata(document: Json) -> Json:
    """Its `metadata`, or else its fields that a passage lacks, as plain JSON values."""
    own = document.get("metadata")
    if not isinstance(own, Mapping):
        own = without(document, Passage.__dataclass_fields__)
    return json.loads(json.dumps(dict(own), default=str, skipkeys=True), parse_constant=lambda _: None)


def leading_system(messages: Sequence[Message]) -> Turns:
    return tuple(takewhile(lambda message: message.role == "system", messages))


def _within_limit(listed: Sequence[Any], name: str) -> tuple[Any, ...]:
    if len(listed) > MAX_LISTED:
        raise InputError(f"the query has {len(listed):,} {name}; the limit is {MAX_LISTED:,}")
    return tuple(listed)


_SETTINGS = Settings.__dataclass_fields__
_RANGES = {
    "max_tokens": (int, 1, 1_000_000),
    "seed": (int, -(2**63), 2**63),
    "temperature": (int | float, 0, 100),
    "top_p": (int | float, 0, 1),
    "frequency_penalty": (int | float, -2, 2),
    "presence_penalty": (int | float, -2, 2),
}


def parse_settings(given: Mapping[str, Any]) -> Settings:
    values = {}
    for name, value in given.items():
        known(name, "setting", _SETTINGS)
        if value is not None:
            values[name] = _setting(name, value)
    return Settings(**values)


def _setting(name: str, value: Any) -> Any:
    if name in _RANGES:
        kind, low, high = _RANGES[name]
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
            number = "whole number" if kind is int else "number"
            raise InputError(f"{name} is {value!r}; give a {number} from {low} to {high}")
    elif name == "stop":
        words = [value] if isinstance(value, str) else value
        if not (_is_list_of(words, str) and all(words)):
            raise InputError(f"stop is {words!r}; give a non-empty string or a list of them")
        return _within_limit(words, "stop words")
    elif name == "tools":
        if not _is_list_of(value, Mapping):
            raise InputError("tools must be a list of tool definitions in OpenAI's form")
        return _within_limit(value, name)
    elif name == "response_format":
        if not isinstance(value, Mapping):
            raise InputError("response_format must be a mapping such as {'type': 'json_object'}")
        return None if value.get("type") == "text" else value
    elif name == "reasoning_effort" and not isinstance(value, str):
        raise InputError("reasoning_effort must be a word such as 'low' or 'high'")
    elif name.endswith("_body"):
        return _other_fields(name, value)
    return value


def _other_fields(setting: str, fields: Any) -> Json | None:
    if not isinstance(fields, Mapping) or not _is_list_of(list(fields), str):
        raise InputError(f"{setting} must be a mapping from the names of request fields to their values")
    for name in fields:
        if name in _SETTINGS or name in RESERVED_FIELDS:
            fix = "give it as a setting of its own" if name in _SETTINGS else "kenroute sets it"
            raise InputError(f"{setting} cannot hold '{name}'; {fix}")
    return dict(fields) or None


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _as_chat(query: Sequence[Any]) -> Iterator[Any]:
    for raw in query:
        if type(raw) is dict:
            yield raw
        elif hasattr(raw, "additional_kwargs"):  # LangChain's
            from kenroute.messages.langchain import chat_messages

            yield from chat_messages(raw)
        elif isinstance(raw, tuple) and len(raw) == 2:
            yield {"role": raw[0], "content": raw[1]}
        else:
            yield raw


def _message(raw: Any) -> Message:
    if isinstance(raw, Message):
        return raw
    if not isinstance(raw, (dict, Mapping)):
        raise InputError(f"a message is a mapping with 'role' and 'content', not {type(raw).__name__}")
    role = str(raw.get("role"))
    if role not in ROLES:
        raise InputError(unknown("message role", role[:40], ROLES))
    text, media, parts = _content(raw.get("content"))
    try:
        calls = tuple(map(_tool_call, raw["tool_calls"])) if raw.get("tool_calls") else ()
    except (KeyError, TypeError, AttributeError):
        raise InputError("a tool call needs 'id' and 'function': {'name', 'arguments'}") from None
    extra = _others(raw, _MESSAGE_KEYS)
    if role in ("developer", "function"):
        extra["role"] = role
    if raw.get("content") == "" and (calls or extra):
        extra["content"] = ""  # some servers want this beside a call, and others null
    return Message(ROLES[role], whole(text), media, calls, raw.get("tool_call_id"), raw.get("name"), parts, extra)


def _others(raw: Mapping[str, Any], known: set[str]) -> Json:
    if known.issuperset(raw):
        return {}
    return {key: value for key, value in raw.items() if key not in known and value is not None}


def _content(content: object) -> tuple[str, tuple[Json, ...], tuple[Json, ...]]:
    """The text, the parts that are not text, and all the parts."""
    if content is None or isinstance(content, str):
        return content or "", (), ()
    if not isinstance(content, Sequence):
        raise InputError(f"a message's content is a string or a list of parts, not {type(content).__name__}")
    media, parts = [], []
    for part in content:
        part = text_part(part) if isinstance(part, str) else part
        if not isinstance(part, Mapping) or "type" not in part:
            raise InputError("a content part is a string or a mapping with 'type'")
        if part["type"] in ("text", "input_text", "output_text"):
            if not isinstance(part.get("text"), str):
                raise InputError("a text part needs a string under 'text'")
            part = {**part, **text_part(whole(part["text"]))}
        elif part["type"] not in ("refusal", "thinking", "redacted_thinking"):  # any model can go on without these
            media.append(dict(part))
        parts.append(dict(part))
    return _text_of(parts), tuple(media), tuple(parts)


def _text_of(parts: Sequence[Json]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def _tool_call(call: Json) -> ToolCall:
    extra = _others(call, _CALL_KEYS)
    if call.get("type") == "custom":
        return ToolCall(str(call["id"]), str(call["custom"]["name"]), str(call["custom"]["input"]), "custom", extra)
    arguments = call["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(str(call["id"]), str(call["function"]["name"]), text, extra=extra)
