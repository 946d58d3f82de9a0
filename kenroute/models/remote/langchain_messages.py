"""Our messages as a LangChain model takes them, and its reply as ours."""

import json
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.ai import AIMessageChunk, add_ai_message_chunks
from langchain_core.messages.tool import default_tool_parser

from kenroute.errors import RemoteError
from kenroute.messages.queries import Message
from kenroute.models.remote.replies.reply import Reply

# Each integration keeps its provider's state in its own way, so the message is kept as it made it.
_STATE = "langchain_message"
_READ = ("refusal", "tool_calls", "parsed", "function_call")


def to_langchain(message: Message) -> BaseMessage:
    plain = message.to_openai()
    content = plain["content"] or ""
    if message.role == "tool":
        return ToolMessage(content, tool_call_id=message.tool_call_id or "", name=message.name)
    if message.role == "user":
        return HumanMessage(content, name=message.name)
    if message.role == "system":
        role = {"__openai_role__": "developer"} if plain["role"] == "developer" else {}
        return SystemMessage(content, name=message.name, additional_kwargs=role)
    valid, invalid = default_tool_parser([replace(call, type="function").to_openai() for call in message.tool_calls])
    own = {"content": content or plain.get("refusal", ""), **plain.get(_STATE, {})}
    return AIMessage(**own, tool_calls=valid, invalid_tool_calls=invalid, name=message.name)


def from_model(output: Any) -> AIMessage:
    if isinstance(output, str):  # a text-completion model
        return AIMessageChunk(content=output)
    if not isinstance(output, AIMessage):
        raise TypeError(f"it returned {type(output).__name__}, not an AIMessage; pass the chat model alone")
    return output


def read_piece(reply: Reply, message: AIMessage) -> None:
    """The text, the thinking and the log-probabilities of a chunk or a whole message."""
    metadata = message.response_metadata
    reply.served_by(metadata.get("model_name"), metadata.get("service_tier"))
    entries = metadata.get("logprobs")
    if isinstance(entries, dict):
        entries = entries.get("content")
    if isinstance(entries, list):
        reply.logprobs += entries
    if isinstance(thinking := message.additional_kwargs.get("reasoning_content"), str):
        reply.thinking += thinking
    elif not isinstance(message.content, str):
        reply.thinking += "".join(str(block.get("reasoning", "")) for block in message.content_blocks)
    reply.write(str(message.text))


def read_end(reply: Reply, messages: list[Any]) -> None:
    """Add what only the pieces together can tell."""
    if not messages:
        raise RemoteError(f"{reply.name} ended its stream with no answer; try again", retryable=True)
    whole = add_ai_message_chunks(*messages) if len(messages) > 1 else messages[0]
    metadata = whole.response_metadata
    reply.count(whole.usage_metadata)
    if isinstance(raw := metadata.get("token_usage"), dict) and "total_tokens" in raw:
        reply.count(raw)  # the provider's own block, which may hold its cost
    # A chunk's parsed calls are completed by guesswork where the JSON is cut, so its raw text comes first.
    for call in getattr(whole, "tool_call_chunks", None) or [*whole.tool_calls, *whole.invalid_tool_calls]:
        reply.calls.add(
            {"id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}}, is_whole=True
        )
    reply.refusal = whole.additional_kwargs.get("refusal") or ""
    reply.state = _state(whole)
    names = ("finish_reason", "stop_reason", "done_reason", "stopReason")
    finish = next((metadata[name] for name in names if metadata.get(name)), None)
    # A provider always ends on a finish reason, but its client accepts a stream that just stops.
    if reply.streamed and metadata.get("model_provider") and not (finish or metadata.get("status")):
        raise RemoteError(f"{reply.name} ended its stream before the answer was whole; try again", retryable=True)
    reply.finish = str(finish or metadata.get("status") or "stop")


def _state(whole: AIMessage) -> dict[str, Any]:
    own = {key: value for key, value in whole.additional_kwargs.items() if key not in _READ and value}
    blocks = [] if isinstance(whole.content, str) else [block for block in whole.content if isinstance(block, dict)]
    if not own and all(block.keys() <= {"type", "text", "index"} for block in blocks):
        return {}
    format = {
        key: value for key, value in whole.response_metadata.items() if key in ("model_provider", "output_version")
    }
    kept = {"content": whole.content, "additional_kwargs": own, "response_metadata": format}
    try:
        return {_STATE: json.loads(json.dumps(kept))}
    except (TypeError, ValueError):  # it could not travel with a caller's conversation
        return {}
