"""OpenAI's chat completions format: the request's body, and the reading of a reply."""

from collections.abc import Mapping
from typing import Any

from kenroute.models.backend import Prompt
from kenroute.models.remote.reply import Reply
from kenroute.models.remote.spec import RemoteSpec

PATH = "/chat/completions"


def request(spec: RemoteSpec, prompt: Prompt, streamed: bool) -> dict[str, Any]:
    given = {name: value for name, value in vars(prompt.settings).items() if value not in (None, ())}
    if "max_tokens" in given:
        given[spec.max_tokens_field] = given.pop("max_tokens")
    if prompt.capture.logprobs:
        given["logprobs"] = True
    if streamed:
        given |= {"stream": True, "stream_options": {"include_usage": True}}
    if not prompt.settings.tools:  # servers refuse these two on their own
        given.pop("tool_choice", None)
        given.pop("parallel_tool_calls", None)
    body = {"model": spec.name, "messages": [message.to_openai() for message in prompt.messages]}
    return body | spec.extra_body | {name: value for name, value in given.items() if name not in spec.omit}


def read(reply: Reply, body: Mapping[str, Any], whole: bool) -> None:
    """Take a whole completion or one chunk. A wrong shape raises TypeError, LookupError or AttributeError."""
    if whole and not isinstance(body["choices"][0]["message"], dict):
        raise TypeError
    if isinstance(usage := body.get("usage"), dict):
        reply.count(usage.get("prompt_tokens"), usage.get("completion_tokens"))
    if not body.get("choices"):
        return
    choice = body["choices"][0]
    message = choice.get("delta") or choice.get("message") or {}
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    reply.refused |= bool(message.get("refusal"))
    for number, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function") or {}
        index = call.get("index", number) if choice.get("delta") else object()
        reply.add_call(index, call.get("id"), function.get("name"), function.get("arguments"))
    if isinstance(logprobs := choice.get("logprobs"), dict):
        reply.logprobs += [entry.get("logprob") for entry in logprobs.get("content") or ()]
    reply.write(content or message.get("refusal") or "")
    if choice.get("finish_reason"):
        reply.finish = str(choice["finish_reason"])
