"""Where a request stands in its conversation, from its content alone."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kenroute.messages.queries import Message, Query, leading_system
from kenroute.records import Json, without

CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")  # clients move these from turn to turn
CACHE_FIELDS = ("cache_control", "prompt_cache_key", "prompt_cache_retention")  # of a request
_STEPS_BACK = 4  # a log may lack a call, and another replica may have served one


class Trail(NamedTuple):
    """Digests. A request continues the one whose `turns` is among its `earlier`."""

    frame: bytes  # of the system prompt, the tools and the schema
    turns: bytes  # of the other messages
    earlier: tuple[bytes, ...]  # of those before each of the last replies, the latest first
    length: int  # in messages


def trail_of(query: Query) -> Trail:
    turns, earlier = hashlib.sha256(), []
    for message in query.messages[len(leading_system(query.messages)) :]:
        if message.role == "assistant":
            earlier.append(turns.digest())
        calls = "".join(call.name + call.arguments for call in message.tool_calls)
        turns.update(_encoded(f"\0{message.role}\0{len(message.media)}\0{calls}\0"))
        turns.update(_encoded(message.text))
    frame = hashlib.sha256(_encoded(frame_of(query))).digest()
    return Trail(frame, turns.digest(), tuple(reversed(earlier[-_STEPS_BACK:])), len(query.messages))


def frame_of(query: Query) -> str:
    """What an application sends with every request."""
    return "\n".join([*(message.text for message in leading_system(query.messages)), *_schemas(query)])


def prompt_bytes(query: Query) -> int:
    texts = [message.text for message in query.messages]
    texts += [call.arguments for message in query.messages for call in message.tool_calls]
    return len(_encoded("".join([*texts, *_schemas(query)])))


def marks_an_hour(messages: Sequence[Message], fields: Json) -> bool:
    """Whether a cache mark asks for an hour. `fields` are the request's others, its tools among them."""
    blocks: list[Json] = [fields, *fields.get("tools", ())]
    for message in messages:
        blocks += [message.extra, *message.parts]
    marks = (block.get("cache_control") for block in blocks if block and isinstance(block, Mapping))
    return any(isinstance(mark, Mapping) and mark.get("ttl") == "1h" for mark in marks)


def is_kept_long(query: Query) -> bool:
    """Whether it asks the provider to keep its cache for an hour or more."""
    fields = {**(query.settings.extra_body or {}), "tools": query.settings.tools}
    return marks_an_hour(query.messages, fields) or fields.get("prompt_cache_retention") == "24h"


def marks_in(block: Json) -> Json:
    return {name: block[name] for name in CACHE_MARKS if block.get(name)}


def unmarked(block: Json) -> Json:
    """A message or a tool, in OpenAI's form, as it would be with no cache marks."""
    parts = block.get("content")
    if not isinstance(parts, list) or not any(map(marks_in, parts)):
        return without(block, CACHE_MARKS)
    parts = [without(part, CACHE_MARKS) for part in parts]
    is_text = all(part.keys() == {"type", "text"} for part in parts)
    return without(block, CACHE_MARKS) | {"content": "\n".join(part["text"] for part in parts) if is_text else parts}


def _schemas(query: Query) -> list[str]:
    schemas = (*query.settings.tools, query.settings.response_format)
    return [json.dumps(without(schema, CACHE_MARKS), default=str) for schema in schemas if schema]


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
