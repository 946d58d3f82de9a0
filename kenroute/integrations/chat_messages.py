"""Between LangChain's messages and errors and ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from langchain_core import exceptions
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.block_translators import register_translator
from langchain_core.messages.tool import default_tool_parser, tool_call_chunk

from kenroute.errors import BudgetError, DeadlineError, InputError, KenrouteError, TooLong
from kenroute.models.remote.failures import KeyRefused, RateLimited, RequestRefused, TimedOut, Unreachable
from kenroute.records import Result

_STATE = "kenroute_state"  # in additional_kwargs, which survive being stored and merged
_COUNTERPARTS: tuple[tuple[Any, type[exceptions.ModelError]], ...] = (
    (TooLong, exceptions.ContextOverflowError),
    (InputError | RequestRefused, exceptions.ModelInvalidRequestError),
    (KeyRefused, exceptions.ModelAuthenticationError),
    (RateLimited | BudgetError, exceptions.ModelRateLimitError),
    (DeadlineError | TimedOut, exceptions.ModelTimeoutError),
    (Unreachable, exceptions.ModelConnectionError),
    (KenrouteError, exceptions.ModelAPIError),
)


class Abstained(KenrouteError, exceptions.ModelRefusalError):
    """The router abstained where the caller needs an object, so there is no message to return."""


@contextmanager
def langchain_errors() -> Iterator[None]:
    """Errors leave as instances of both their own class and langchain-core's, so either `except` catches them."""
    try:
        yield
    except KenrouteError as error:
        kind: type = type(error)
        both = _both(kind)(str(error), retryable=error.retryable, retry_after=error.retry_after)
        both.is_retryable = error.retryable
        raise both.with_traceback(error.__traceback__) from error.__cause__


@cache
def _both(ours: type) -> Any:
    if issubclass(ours, exceptions.ModelError):
        return ours
    theirs = next(theirs for kind, theirs in _COUNTERPARTS if issubclass(ours, kind))
    # A class made at run time cannot be pickled by name, so it crosses processes as our own.
    body = {"__module__": ours.__module__, "__reduce__": lambda error: (ours, error.args, vars(error))}
    return type(ours.__name__, (ours, theirs), body)


def to_query(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    query = []
    for message in messages:
        if not isinstance(message, AIMessage):
            try:
                query += convert_to_openai_messages([message])
            except ValueError as error:
                raise InputError(f"a message cannot be read: {str(error)[:300]}") from None
            continue
        # Of another model's message only the text and the calls are kept. Ours also carry their provider's state.
        own = message.additional_kwargs.get(_STATE, {})
        calls = [
            {
                **own.get("calls", {}).get(c["id"], {}),
                "id": c["id"],
                "function": {"name": c["name"], "arguments": c["args"]},
            }
            for c in (*message.tool_calls, *message.invalid_tool_calls)
        ]
        content = str(message.text) or (None if calls else "")
        turn = {"role": "assistant", "content": content, "tool_calls": calls, "name": message.name}
        query.append(own.get("message", {}) | turn)
    return query


def to_message(result: Result) -> AIMessage:
    valid, invalid = default_tool_parser(
        [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in result.tool_calls]
    )
    return AIMessage(result.answer, tool_calls=valid, invalid_tool_calls=invalid, **_metadata(result))


def last_chunk(result: Result) -> AIMessageChunk:
    """Tool calls, usage and the route record ride on this chunk alone, since adding chunks would merge repeats."""
    calls = [
        tool_call_chunk(name=call.name, args=call.arguments, id=call.id, index=index)
        for index, call in enumerate(result.tool_calls)
    ]
    return AIMessageChunk(content="", tool_call_chunks=calls, chunk_position="last", **_metadata(result))


def _metadata(result: Result) -> dict[str, Any]:
    usage = result.usage
    own = {"message": dict(result.state), "calls": {c.id: dict(c.extra) for c in result.tool_calls if c.extra}}
    return {
        "usage_metadata": _filled(
            input_token_details=_filled(cache_read=usage.cached_tokens, cache_creation=usage.cache_write_tokens),
            output_token_details=_filled(reasoning=usage.reasoning_tokens),
        )
        | {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
        "additional_kwargs": _filled(
            reasoning_content=result.thinking, refusal=result.refusal, **{_STATE: _filled(**own)}
        ),
        "response_metadata": {
            "model_name": result.model or "kenroute",
            "finish_reason": result.finish_reason,
            "kenroute": result.to_dict(),
            **({"model_provider": "kenroute"} if result.citations else {}),  # which chooses `_cited_blocks`
            **_filled(logprobs=result.logprobs),
        },
    }


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _cited_blocks(message: AIMessage) -> list[Any]:
    """`content_blocks` with LangChain's standard citations on the text, so that `content` can stay a string."""
    blocks: list[Any] = message.model_copy(update={"response_metadata": {}}).content_blocks
    annotations = [_annotation(one) for one in message.response_metadata.get("kenroute", {}).get("citations", ())]
    text = next((block for block in blocks if block["type"] == "text"), None)
    if text is None:  # a stream's last chunk
        return [{"type": "text", "text": "", "annotations": annotations}, *blocks]
    return [block | {"annotations": annotations} if block is text else block for block in blocks]


def _annotation(citation: dict[str, Any]) -> dict[str, Any]:
    place = {"start_index": citation["start"], "end_index": citation["end"]}
    if not citation["supported"]:
        return {"type": "non_standard_annotation", "value": {"supported": False, **place}}
    extras = {name: citation[name] for name in ("page", "passage", "support")}
    return {"type": "citation", "title": citation["source"], "cited_text": citation["quote"], "extras": extras, **place}


register_translator("kenroute", _cited_blocks, _cited_blocks)
