"""Between LangChain's messages and errors and ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from langchain_core import exceptions
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.block_translators import register_translator
from langchain_core.messages.tool import default_tool_parser, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from kenroute.errors import BudgetError, DeadlineError, InputError, KenrouteError, TooLong
from kenroute.messages.langchain import STATE
from kenroute.models.remote.failures import KeyRefused, RateLimited, RequestRefused, TimedOut, Unreachable
from kenroute.records import Json, Result, filled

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


def to_result(result: Result) -> ChatResult:
    valid, invalid = default_tool_parser(
        [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in result.tool_calls]
    )
    message = AIMessage(result.answer, tool_calls=valid, invalid_tool_calls=invalid, **_metadata(result))
    return ChatResult(generations=[ChatGeneration(message=message)])


def text_chunk(text: str, **fields: Any) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=AIMessageChunk(content=text, **fields))


def last_chunk(result: Result) -> ChatGenerationChunk:
    """Tool calls, usage and the route record ride on this chunk alone, since adding chunks would merge repeats."""
    calls = [
        tool_call_chunk(name=call.name, args=call.arguments, id=call.id, index=index)
        for index, call in enumerate(result.tool_calls)
    ]
    return text_chunk("", tool_call_chunks=calls, chunk_position="last", **_metadata(result))


def _metadata(result: Result) -> Json:
    used = result.usage
    usage = {
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "total_tokens": used.input_tokens + used.output_tokens,
    }
    details = {
        "input_token_details": filled({"cache_read": used.cached_tokens, "cache_creation": used.cache_write_tokens}),
        "output_token_details": filled({"reasoning": used.reasoning_tokens}),
    }
    calls = {call.id: dict(call.extra) for call in result.tool_calls if call.extra}
    state = filled({"message": dict(result.state), "calls": calls})
    about = {"model_name": result.model or "kenroute", "finish_reason": result.finish_reason}
    about |= filled({"kenroute": result.to_dict(), "logprobs": result.logprobs})
    if result.citations:
        about["model_provider"] = "kenroute"  # which chooses `_cited_blocks`
    return {
        "usage_metadata": usage | filled(details),
        "additional_kwargs": filled({"reasoning_content": result.thinking, "refusal": result.refusal, STATE: state}),
        "response_metadata": about,
    }


def _cited_blocks(message: AIMessage) -> list[Any]:
    """`content_blocks` with LangChain's standard citations on the text, so that `content` can stay a string."""
    blocks: list[Any] = message.model_copy(update={"response_metadata": {}}).content_blocks
    annotations = [_annotation(one) for one in message.response_metadata.get("kenroute", {}).get("citations", ())]
    text = next((block for block in blocks if block["type"] == "text"), None)
    if text is None:  # a stream's last chunk
        return [{"type": "text", "text": "", "annotations": annotations}, *blocks]
    return [block | {"annotations": annotations} if block is text else block for block in blocks]


def _annotation(citation: Json) -> Json:
    place = {"start_index": citation["start"], "end_index": citation["end"]}
    if not citation["supported"]:
        return {"type": "non_standard_annotation", "value": {"supported": False, **place}}
    extras = {name: citation[name] for name in ("page", "passage", "support")}
    return {"type": "citation", "title": citation["source"], "cited_text": citation["quote"], "extras": extras, **place}


register_translator("kenroute", _cited_blocks, _cited_blocks)
