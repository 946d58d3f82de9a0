"""OpenAI's chat completions format: the request's body, and the reading of a reply."""

from typing import Any

from kenroute.models.backend import Prompt
from kenroute.models.remote.replies.pieces import merge
from kenroute.models.remote.replies.reply import Reply
from kenroute.records import Json

PATH = "/chat/completions"
_READ = ("role", "content", "tool_calls", "refusal", "index", "token_id", "channel")  # the rest is the provider's state
_THINKING = ("reasoning_content", "reasoning", "reasoning_text", "thinking")


def request(prompt: Prompt, fields: Json, streamed: bool) -> Json:
    """`fields` holds the model's name and the settings."""
    messages = [message.to_openai() for message in prompt.messages]
    for message in messages:
        message.pop("reasoning_items", None)  # the Responses API's own
    body = {"model": fields["model"], "messages": messages, **fields}
    if streamed:
        body |= {"stream": True, "stream_options": {**body.get("stream_options", {}), "include_usage": True}}
    else:
        body.pop("stream_options", None)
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
    if not (whole or body.get("choices")):
        return
    choice = body["choices"][0]
    if whole and not (choice.get("finish_reason") or isinstance(choice["message"], dict)):
        raise TypeError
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
        reply.thinking += "".join(_text(part.get("thinking")) for part in content if part.get("type") == "thinking")
        content = _text(content)
    if state := {key: value for key, value in message.items() if key not in _READ and value is not None}:
        shown = next((state[key] for key in _THINKING if state.get(key) and isinstance(state[key], str)), "")
        details = state.get("reasoning_details") or ()
        reply.thinking += shown or "".join(_text(one.get("text") or one.get("summary")) for one in details)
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
