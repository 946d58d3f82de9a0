"""The request that a URL model gets, and what its refusals have taught about that.

Only our own additions, spellings, and fields that ask for nothing are ever changed. A setting that the caller or the
policy chose goes out as it is, and its refusal fails the route.
"""

import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from kenroute.models.backend import Prompt
from kenroute.models.remote.apis import completions, responses
from kenroute.models.remote.spec import RemoteSpec
from kenroute.queries import BOOKKEEPING_FIELDS, Message
from kenroute.storage import digest

_NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "parallel_tool_calls": True}
_REFUSED = re.compile(
    r"unsupported|support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed|enabled|available|accepted)"
    r"|\bonly\b|invalid|deprecated|extra|forbidden|cannot|can't|must"
)
_UNKNOWN = re.compile(r"unknown|unrecogni[sz]ed|unsupported parameter|extra.(inputs|forbidden)")
_ADDED = ("stream_options", "include", "store")  # by the wire formats
_NEW_NAME_HOSTS = ("api.openai.com", ".openai.azure.com")
_NEW_NAME_MODELS = re.compile(r"gpt-[5-9]|o[1-9]\b")
# What Google and DeepSeek accept on a turn that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_NO_REASONING = " "


def names(said: str, field: str) -> bool:
    """Whether a server's complaint, in lower case, refuses this field. Some write names in camel case."""
    word = re.escape(field.lower().removesuffix("s")).replace("_", "[_ ]?")
    return bool(re.search(rf"(?<![a-z_]){word}s?(?![a-z_])", said) and _REFUSED.search(said))


class Adapter:
    def __init__(self, spec: RemoteSpec) -> None:
        self._spec = spec
        self.api: Any = responses if spec.api == "responses" else completions
        is_new = (urlsplit(spec.url).hostname or "").endswith(_NEW_NAME_HOSTS) or _NEW_NAME_MODELS.match(spec.name)
        chosen = "max_tokens_field" in spec.model_fields_set
        self._limit_name = "max_completion_tokens" if is_new and not chosen else spec.max_tokens_field
        self._refused: set[tuple[str, bool]] = set()  # a field, and whether the request had tools
        self._needs: set[str] = set()

    def body(self, prompt: Prompt, streamed: bool) -> dict[str, Any]:
        turns = tuple(map(self._turn, prompt.messages)) if self._needs else prompt.messages
        fields = self._fields(prompt)
        fields = {name: value for name, value in fields.items() if not self._is_left_out(prompt, name, value)}
        body = self.api.request(replace(prompt, messages=turns), fields, streamed)
        if self.api is completions and "max_tokens" in body:
            body[self._limit_name] = body.pop("max_tokens")
        for name in _ADDED:
            if name in body and self._is_left_out(prompt, name, body[name]):
                del body[name]
        return body

    def learn(self, said: str, prompt: Prompt, body: dict[str, Any]) -> set[tuple[str, bool]]:
        """Take note of a refusal of `body`. The next body differs if there was anything to learn.

        Returns the fields that are newly left out, for `forget`.
        """
        known = set(self._refused)
        if "messages" in body and re.search(r"/responses|responses api", said) and self._spec.api is None:
            self.api = responses
        elif "max_tokens" in body and "max_completion_tokens" in said and re.search(r"instead|support|deprec", said):
            self._limit_name = "max_completion_tokens"
        elif "max_completion_tokens" in body and "max_completion_tokens" in said and _UNKNOWN.search(said):
            self._limit_name = "max_tokens"
        elif re.search(r"thought.?signature", said) and re.search(r"missing|required", said):
            self._needs.add("signature")
        elif "reasoning_content" in said and re.search(r"missing|required|passed back", said):
            self._needs.add("reasoning")
        elif names(said, "developer"):
            self._needs.add("system role")
        elif re.search(r"tool.?calls?(\[\d+\])?.id\b", said) and re.search(r"length|too long|pattern", said):
            self._needs.add("short ids")
        else:
            sent = self._fields(prompt) | {name: body[name] for name in _ADDED if name in body}
            if "include" in body and "encrypted" in said and "not supported" in said:
                said += " include"
            for name, value in sent.items():
                if is_ours(prompt, name, value) and names(said, name):
                    self._refused.add((name, bool(prompt.settings.tools)))
        return self._refused - known

    def forget(self, fields: set[tuple[str, bool]]) -> None:
        """Leaving these out did not help, so they were not the cause: some servers quote the whole request."""
        self._refused -= fields

    def _fields(self, prompt: Prompt) -> dict[str, Any]:
        """The caller's over the policy's, and those over our defaults."""
        settings, capture = prompt.settings, prompt.capture
        given = {name: value for name, value in vars(settings).items() if value is not None and value != ()}
        given.pop("responses_body", None)
        given |= given.pop("extra_body", {})
        if not settings.tools and "tools" not in self._spec.extra_body:  # servers refuse these two on their own
            given.pop("tool_choice", None)
            given.pop("parallel_tool_calls", None)
        ours = {name: given.pop(name) for name in prompt.defaults if name in given}
        if capture.logprobs or capture.top_k:
            given["logprobs"] = True
        if capture.top_k:
            given["top_logprobs"] = capture.top_k
        return {"model": self._spec.name, **ours, **self._spec.extra_body, **given}

    def _is_left_out(self, prompt: Prompt, name: str, value: object) -> bool:
        asked = "logprobs" if name == "top_logprobs" else name
        if name in self._spec.omit or asked in self._spec.omit:
            return True
        if not self._refused or name in self._spec.extra_body:
            return False
        return (asked, bool(prompt.settings.tools)) in self._refused and is_ours(prompt, asked, value)

    def _turn(self, message: Message) -> Message:
        extra, calls, answered = dict(message.extra), list(message.tool_calls), message.tool_call_id
        if "system role" in self._needs and message.role == "system":
            extra.pop("role", None)
        if "reasoning" in self._needs and message.role == "assistant" and not extra.get("reasoning_content"):
            extra["reasoning_content"] = _NO_REASONING
        if "signature" in self._needs and calls and "extra_content" not in calls[0].extra:
            calls[0] = replace(calls[0], extra={**calls[0].extra, "extra_content": _NO_SIGNATURE})
        if "short ids" in self._needs:  # Mistral takes nine letters or digits, and OpenAI forty
            calls, answered = [replace(call, id=_short(call.id)) for call in calls], answered and _short(answered)
        return replace(message, extra=extra, tool_calls=tuple(calls), tool_call_id=answered)


def is_ours(prompt: Prompt, name: str, value: object) -> bool:
    """Whether the request means the same to its caller without this field."""
    settings = prompt.settings
    if name in ("logprobs", "include"):
        return not {**(settings.extra_body or {}), **(settings.responses_body or {})}.get(name)
    is_neutral = name in _NEUTRAL and _NEUTRAL[name] == value
    return is_neutral or name in (*prompt.defaults, "stream_options", *BOOKKEEPING_FIELDS)


def _short(id: str) -> str:
    return id if len(id) == 9 and id.isalnum() else digest(id)[:9]
