"""OpenAI's chat completions format: the request's body, and the reading of a reply."""

from itertools import chain
from typing import Any

from kenroute.messages.queries import SDK_KEYS, Message
from kenroute.messages.transcript import CLAUDE_THINKING
from kenroute.models.backend import Prompt
from kenroute.models.remote.replies.pieces import merge
from kenroute.models.remote.replies.reply import Reply
from kenroute.records import Json, not_null, without

PATH = "/chat/completions"
HEADERS: Json = {}
HINTS = ()
_REPLY = ("id", "object", "created", "model", "choices", "error")
_CHOICE = ("index", "message", "delta", "finish_reason", "logprobs")
_READ = ("role", "content", "tool_calls", "refusal", "index", "token_id", "channel")  # the rest is the provider's state
_THINKING = ("reasoning_content", "reasoning", "reasoning_text", "thinking")


def request(prompt: Prompt, fields: Json, needs: set[str], streamed: bool) -> Json:
    return _streaming({"model": fields["model"], "messages": list(map(_message, prompt.messages)), **fields}, streamed)


def passed(prompt: Prompt, changed: Json, needs: set[str], streamed: bool) -> Json:
    native = prompt.native
    assert native
    turns = []
    for turn, read, given in zip(prompt.messages, native.messages, native.body["messages"], strict=False):
        is_as_sent = (turn is read or turn == read) and (turn.role != "assistant" or _is_clean(given))
        turns.append(given if is_as_sent else _message(turn))
    turns += map(_message, prompt.messages[len(turns) :])
    body = without(native.body, [*changed, "max_completion_tokens"] if "max_tokens" in changed else changed)
    body |= not_null(changed) | {"messages": turns}
    return _streaming(body, streamed)


def _is_clean(given: Json) -> bool:
    """Whether it is free of what an SDK adds to a reply, and a caller sends back unawares."""
    calls = given.get("tool_calls") or ()
    return SDK_KEYS.isdisjoint(chain(given, *calls, *[call.get("function") or () for call in calls]))


def _message(message: Message) -> Json:
    return without(message.to_openai(), ("reasoning_items", CLAUDE_THINKING))  # the other APIs' own


def _streaming(body: Json, streamed: bool) -> Json:
    if streamed:
        body |= {"stream": True, "stream_options": {**(body.get("stream_options") or {}), "include_usage": True}}
    else:
        body = without(body, ("stream", "stream_options") if body.get("stream") else ("stream_options",))
    return body


def failure(body: Json) -> Any:
    """The error that a 200 holds, if any."""
    if body.get("error") or body.get("object") == "error":
        return body
    for choice in body.get("choices") or ():
        if choice.get("error"):
            return choice
    return None


def read(reply: Reply, body: Json, whole: bool) -> None:
    """Take a whole completion or one chunk. A wrong shape raises TypeError, LookupError or AttributeError."""
    reply.count(body.get("usage") or (body.get("x_groq") or {}).get("usage"))
    reply.served_by(body.get("model"), body.get("service_tier"))
    if reply.passes:
        reply.body |= not_null(without(body, _REPLY))
    if not (whole or body.get("choices")):
        return
    choice = body["choices"][0]
    if whole and not (choice.get("finish_reason") or isinstance(choice["message"], dict)):
        raise TypeError
    if reply.passes and (others := not_null(without(choice, _CHOICE))):
        reply.body["choice"] = reply.body.get("choice", {}) | others
    reply.count(choice.get("usage"))  # Moonshot
    if isinstance(logprobs := choice.get("logprobs"), dict):
        reply.logprobs += logprobs.get("content") or ()
    if choice.get("delta") and not (whole and choice.get("message")):
        _read_message(reply, choice["delta"], is_whole=False)
    elif choice.get("message") and not reply.has_output:  # some streams repeat the whole message at their end
        _read_message(reply, choice["message"], is_whole=True)
    if choice.get("finish_reason"):
        reply.finish = str(choice["finish_reason"])


def _read_message(reply: Reply, message: Json, *, is_whole: bool) -> None:
    content = message.get("content")
    if isinstance(content, list):
        reply.think("".join(_text(part.get("thinking")) for part in content if part.get("type") == "thinking"))
        content = _text(content)
    if state := {key: value for key, value in message.items() if key not in _READ and value is not None}:
        name = next((key for key in _THINKING if state.get(key) and isinstance(state[key], str)), _THINKING[0])
        details = state.get("reasoning_details") or ()
        reply.think(state.get(name) or "".join(_text(one.get("text") or one.get("summary")) for one in details), name)
        if is_whole:
            reply.state |= {key: value for key, value in state.items() if value not in ([], {})}
        else:
            merge(reply.state, state)
    reply.refusal += message.get("refusal") or ""
    for call in message.get("tool_calls") or ():
        reply.calls.add(call, is_whole=is_whole)
    reply.write(content or "")


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""
