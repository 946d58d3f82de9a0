"""The request that a URL model gets, and what its refusals have taught about that.

Only our own additions, spellings, hints and the sampling settings are ever changed. Any other setting goes out as it
is, and its refusal fails the route.
"""

import re
from dataclasses import replace
from urllib.parse import urlsplit

from kenroute.messages.conversation import CACHE_MARKS, unmarked
from kenroute.messages.queries import Message, Turns, leading_system
from kenroute.models.remote.apis import APIS, Api, completions, responses
from kenroute.models.remote.failures import StatusError
from kenroute.models.remote.lessons import Lessons, names
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.spec import RemoteSpec
from kenroute.records import Json, filled, without
from kenroute.storage import digest

_UNKNOWN = re.compile(r"unknown|unrecogni[sz]ed|unsupported parameter|extra.(inputs|forbidden)")
_ONE_SYSTEM = re.compile(r"system (message|prompt|role)|roles must alternate")
_ADDED = {"stream_options", "include", "store"}  # by the wire formats
_NEW_NAME_HOSTS = ("api.openai.com", ".openai.azure.com")
_NEW_NAME_MODELS = re.compile(r"gpt-[5-9]|o[1-9]\b")
# What Google and DeepSeek accept on a turn that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_NO_REASONING = " "


class Adapter:
    """For one attempt."""

    def __init__(self, spec: RemoteSpec, reply: Reply, lessons: Lessons) -> None:
        self._spec = spec
        self._reply = reply
        self._lessons = lessons
        self._needs = lessons.needs

    @property
    def api(self) -> Api:
        return responses if "responses" in self._needs else APIS[self._spec.api]

    def body(self) -> Json:
        spec, prompt = self._spec, self._reply.prompt
        if self._needs:
            messages = _one_system(prompt.messages) if "one system" in self._needs else prompt.messages
            prompt = replace(prompt, messages=tuple(map(self._turn, messages)))
        offered = self._offered()
        fields = {"model": spec.name, **spec.extra_body, **self._lessons.kept(prompt, offered)}
        if "logprobs" in spec.omit or ("logprobs" in offered and "logprobs" not in fields):
            fields.pop("top_logprobs", None)
        for name in spec.omit:
            fields.pop(name, None)
        if "no marks" in self._needs:
            fields = without(fields, CACHE_MARKS) | filled({"tools": list(map(unmarked, fields.get("tools", ())))})
        body = self.api.request(prompt, fields, self._reply.streamed)
        if self.api is completions and "max_tokens" in body:
            body[self._limit_name()] = body.pop("max_tokens")
        for name in _ADDED & body.keys() - spec.extra_body.keys():
            if name in spec.omit or self._lessons.is_left_out(prompt, name, body[name]):
                del body[name]
        return body

    def learn(self, refusal: StatusError) -> bool:
        """Take note of a refusal of the body. True if the next one differs."""
        body = self.body()
        said, given = refusal.said, self._reply.prompt.messages
        may_move = "messages" in body and self._spec.api is None and not refusal.quotes_request
        if may_move and re.search(r"/responses|responses api", said):
            self._needs.add("responses")
        elif _refuses_limit_name(said, body):
            self._needs ^= {"other limit name"}
        elif re.search(r"thought.?signature", said) and re.search(r"missing|required", said):
            self._needs.add("signature")
        elif "reasoning_content" in said and re.search(r"missing|required|passed back", said):
            self._needs.add("reasoning")
        elif names(said, "cache_control") and "no marks" not in self._needs:
            self._needs.add("no marks")
        elif names(said, "developer"):
            self._needs.add("system role")
        elif _ONE_SYSTEM.search(said) and _one_system(given) != given:
            self._needs.add("one system")
        elif re.search(r"tool.?calls?(\[\d+\])?.id\b", said) and re.search(r"length|too long|pattern", said):
            self._needs.add("short ids")
        else:
            sent = self._offered() | {name: body[name] for name in _ADDED & body.keys()}
            if "include" in body and "encrypted" in said and "not supported" in said:
                said += " include"
            self._lessons.leave_out(said, self._reply.prompt, sent)
        return self.body() != body

    def _limit_name(self) -> str:
        spec = self._spec
        is_new = spec.max_tokens_field == "max_completion_tokens"
        if "max_tokens_field" not in spec.model_fields_set:
            host = urlsplit(spec.url).hostname or ""
            is_new = host.endswith(_NEW_NAME_HOSTS) or bool(_NEW_NAME_MODELS.match(spec.name))
        if "other limit name" in self._needs:
            is_new = not is_new
        return "max_completion_tokens" if is_new else "max_tokens"

    def _offered(self) -> Json:
        """The fields that the prompt asks for."""
        settings, capture = self._reply.prompt.settings, self._reply.prompt.capture
        given = replace(settings, max_tokens=self._reply.limit or None, responses_body=None).given()
        given |= given.pop("extra_body", {})
        if not settings.tools and "tools" not in self._spec.extra_body:  # servers refuse these two on their own
            given.pop("tool_choice", None)
            given.pop("parallel_tool_calls", None)
        if capture.logprobs or capture.top_k:
            given["logprobs"] = True
        if capture.top_k:
            given["top_logprobs"] = capture.top_k
        return given

    def _turn(self, message: Message) -> Message:
        extra, calls, answered = dict(message.extra), list(message.tool_calls), message.tool_call_id
        if "no marks" in self._needs:
            extra = without(extra, CACHE_MARKS)
            message = replace(message, parts=tuple(without(part, CACHE_MARKS) for part in message.parts))
        if "system role" in self._needs and message.role == "system":
            extra.pop("role", None)
        if "reasoning" in self._needs and message.role == "assistant" and not extra.get("reasoning_content"):
            extra["reasoning_content"] = _NO_REASONING
        if "signature" in self._needs and calls and "extra_content" not in calls[0].extra:
            calls[0] = replace(calls[0], extra={**calls[0].extra, "extra_content": _NO_SIGNATURE})
        if "short ids" in self._needs:  # Mistral takes nine letters or digits, and OpenAI forty
            calls, answered = [replace(call, id=_short(call.id)) for call in calls], answered and _short(answered)
        return replace(message, extra=extra, tool_calls=tuple(calls), tool_call_id=answered)


def _one_system(messages: Turns) -> Turns:
    """With the leading system messages joined, since some chat templates take only one."""
    texts = [message.text for message in leading_system(messages)]
    return (Message("system", "\n\n".join(texts)), *messages[len(texts) :]) if len(texts) > 1 else messages


def _refuses_limit_name(said: str, body: Json) -> bool:
    if "max_completion_tokens" not in said:
        return False
    if "max_tokens" in body:
        return bool(re.search(r"instead|support|deprec", said))
    return "max_completion_tokens" in body and bool(_UNKNOWN.search(said))


def _short(id: str) -> str:
    return id if len(id) == 9 and id.isalnum() else digest(id)[:9]
