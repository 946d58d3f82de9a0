"""The request that a URL model gets: fitted to its known quirks, and to what its refusals have taught.

Spellings, hints, limits and the sampling settings give way. Anything else goes out as it is, and its refusal fails the
route. In the caller's own API, the request is the caller's but for those changes.
"""

import re
from dataclasses import replace
from urllib.parse import urlsplit

from kenroute.messages.conversation import CACHE_MARKS, unmarked
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Prompt
from kenroute.models.remote import quirks
from kenroute.models.remote.apis import APIS, completions, messages
from kenroute.models.remote.failures import StatusError
from kenroute.models.remote.lessons import Lessons, names
from kenroute.models.remote.reshaping import as_functions, insisting, one_system, reshaped
from kenroute.models.remote.spec import RemoteSpec
from kenroute.records import Json, filled, without

_UNKNOWN = re.compile(r"unknown|unrecogni[sz]ed|unsupported parameter|extra.(inputs|forbidden)")
_ONE_SYSTEM = re.compile(r"system.? (message|prompt|role)|role .?system|roles must alternate")
_CALL_ID = re.compile(r"(tool.?(calls?|use)|call)(\[\d+\]|\.\d+)?.id\b")
_ADDED = {"stream_options", "include", "store"}  # by the wire formats
_OPENAI = ("api.openai.com", ".openai.azure.com")
_NO_TOOLS_IN_CHAT = re.compile(r"gpt-(5\.[6-9]|[6-9])")


class Adapter:
    """For one attempt."""

    def __init__(self, spec: RemoteSpec, prompt: Prompt, lessons: Lessons) -> None:
        self._spec, self._prompt, self._lessons = spec, prompt, lessons
        self._quirks, self._host = quirks.quirks_of(spec.name), urlsplit(spec.url).hostname or ""
        self.name = "responses" if "responses" in lessons.needs else spec.api or self._usual_api()
        self.api = APIS[self.name]
        self.crosses = bool(prompt.native and prompt.native.api != self.name)
        self.passes = self._passes()
        self.changes: list[str] = []  # of which the caller is to be warned

    @property
    def headers(self) -> dict[str, str]:
        own = self._prompt.native.headers if self._prompt.native and not self.crosses else {}
        return {**self.api.HEADERS, **own}

    def body(self, limit: int, streamed: bool) -> Json:
        """`limit` is in tokens, or 0 for none."""
        spec, needs, self.changes = self._spec, self._needs(), []
        offered = self._offered(limit)
        fields = without(self._fitted(offered, needs), spec.omit)
        turns = self._prompt.messages
        if (
            "tool_choice" in fields
            and fields["tool_choice"] != offered["tool_choice"]
            and fields["tool_choice"] == "auto"
        ):
            turns = (*turns, Message("user", insisting(offered["tool_choice"])))
        prompt = replace(self._prompt, messages=reshaped(turns, needs))
        if self.passes and prompt.native:
            asked = _fields(prompt.native.settings)
            changed = {name: fields.get(name) for name in asked | fields if asked.get(name) != fields.get(name)}
            body = self.api.passed(prompt, changed, needs, streamed)
            body = {**spec.extra_body, **body, "model": spec.name}
        else:
            fields = {"model": spec.name, **without(spec.extra_body, spec.omit), **fields}
            body = self.api.request(prompt, fields, needs, streamed)
        if self.api is completions:
            self._name_limit(body, needs)
        for name in ({*_ADDED, *self.api.HINTS, *spec.omit} & body.keys()) - (spec.extra_body.keys() - {*spec.omit}):
            if name in spec.omit or self._lessons.has_lost(name, body[name]):
                del body[name]
        return body

    def learn(self, refusal: StatusError, limit: int, streamed: bool) -> bool:
        """Take note of a refusal of the body. True if the next one differs."""
        body, lessons, said = self.body(limit, streamed), self._lessons, refusal.said
        if need := self._need_shown(refusal, body):
            lessons.needs ^= {need} if need == "other limit name" else {need} - lessons.needs
        elif "signature" not in said:
            added = {name: body[name] for name in {*_ADDED, *self.api.HINTS} & body.keys()}
            if "include" in body and "encrypted" in said and "not supported" in said:
                said += " include"
            if names(said, "effort") or names(said, "reasoning"):
                said += " reasoning_effort"
            if "expected" in said and "thinking" in said:  # of this conversation, whose last turn another model made
                said, lessons.is_doubtful = f"{said} unsupported context_management", True
            sent = self._fitted(self._offered(limit), self._needs())
            lessons.leave_out(said, self._prompt, sent | added, self._hints())
        return Adapter(self._spec, self._prompt, lessons).body(limit, streamed) != body

    def _need_shown(self, refusal: StatusError, body: Json) -> str | None:
        said, given, needs = refusal.said, self._prompt.messages, self._needs()
        may_move = self.api is completions and self._spec.api is None and not refusal.quotes_request
        has_others = any("function" not in tool for tool in self._prompt.settings.tools)
        shown = {
            "responses": may_move and re.search(r"/responses|responses api", said),
            "other limit name": _refuses_limit_name(said, body),
            "signature": re.search(r"thought.?signature", said) and re.search(r"missing|required", said),
            "reasoning": "reasoning_content" in said and re.search(r"missing|required|passed back", said),
            quirks.NO_MARKS: names(said, "cache_control"),
            "system role": names(said, "developer"),
            quirks.ONE_SYSTEM: _ONE_SYSTEM.search(said) and one_system(given) != given,
            quirks.SHORT_IDS: _CALL_ID.search(said) and re.search(r"length|too long|pattern", said),
            quirks.NO_FORCING: names(said, "tool_choice") and _is_forced(self._prompt.settings.tool_choice),
            quirks.FUNCTIONS_ONLY: has_others and re.search(r"custom|tools?\W+\d*\W*(type|function)|tool type", said),
            quirks.NO_BUDGET: self.api is messages and names(said, "enabled") and "adaptive" in said,
            quirks.BUDGET: self.api is messages and names(said, "adaptive"),
        }
        return next(
            (n for n, is_shown in shown.items() if is_shown and (n not in needs or n == "other limit name")), None
        )

    def _usual_api(self) -> str:
        if self._host == "api.anthropic.com":
            return "messages"
        prompt = self._prompt
        needs_it = prompt.settings.tools and _NO_TOOLS_IN_CHAT.match(self._spec.name)
        is_callers = prompt.native and prompt.native.api == "responses"
        return "responses" if self._host == _OPENAI[0] and (needs_it or is_callers) else "chat"

    def _passes(self) -> bool:
        """Not where the policy has added to the prompt. An assistant's turn may have had its state put back."""
        native, turns = self._prompt.native, self._prompt.messages
        if not (native and native.body) or self.crosses or len(turns) != len(native.messages):
            return False
        if self.name == "responses" and self._needs() & {quirks.FUNCTIONS_ONLY, quirks.ONE_SYSTEM, quirks.SHORT_IDS}:
            return False
        return all(a is b or a.role == "assistant" or a == b for a, b in zip(turns, native.messages, strict=True))

    def _needs(self) -> set[str]:
        needs = {*self._quirks.needs, *self._lessons.needs}
        if self.crosses and not self._quirks.is_by_openai:
            needs |= {quirks.ONE_SYSTEM, quirks.FUNCTIONS_ONLY}
        if "cache_control" in self._spec.omit:
            needs.add(quirks.NO_MARKS)
        elif self.api is messages:
            needs.discard(quirks.NO_MARKS)
        return needs

    def _hints(self) -> set[str]:
        """What may go if it is refused, besides what always may. Another API's fields were not meant for this one."""
        is_foreign = self.crosses or (self.api is messages and not self._prompt.native)
        return {*self.api.HINTS, *((self._prompt.settings.extra_body or ()) if is_foreign else ())}

    def _offered(self, limit: int) -> Json:
        """The fields that the prompt asks for."""
        settings, capture = self._prompt.settings, self._prompt.capture
        given = _fields(replace(settings, max_tokens=limit or None))
        if capture.logprobs or capture.top_k:
            given["logprobs"] = True
        if capture.top_k:
            given["top_logprobs"] = capture.top_k
        return given

    def _fitted(self, offered: Json, needs: set[str]) -> Json:
        fields = self._lessons.kept(self._prompt, offered, self._hints())
        if "logprobs" in self._spec.omit or ("logprobs" in offered and "logprobs" not in fields):
            fields.pop("top_logprobs", None)
        if "reasoning_effort" in fields:
            fields["reasoning_effort"] = self._quirks.effort(fields["reasoning_effort"])
            if fields["reasoning_effort"] is None:
                del fields["reasoning_effort"]
        for name in fields.keys() & ({"temperature", "top_p"} if quirks.NO_SAMPLING in needs else set()):
            if (value := fields.pop(name)) != 1:
                self.changes.append(f"refuses a {name} of {value:g}, so it was left out")
        if quirks.NO_MARKS in needs:
            fields = without(fields, CACHE_MARKS) | filled({"tools": tuple(map(unmarked, fields.get("tools", ())))})
        if "tools" in fields:
            self._fit_tools(fields, needs)
        if not (fields.get("tools") or self.passes or "tools" in self._spec.extra_body):
            fields = without(fields, ("tools", "tool_choice", "parallel_tool_calls"))  # servers refuse these alone
        return fields

    def _fit_tools(self, fields: Json, needs: set[str]) -> None:
        tools, choice = fields["tools"], fields.get("tool_choice")
        is_limited = quirks.FUNCTIONS_ONLY in needs or (self.api is messages and not self._prompt.native)
        if is_limited or self.crosses:
            hosted = [str(tool.get("type"))[:40] for tool in tools if tool.keys().isdisjoint(("function", "custom"))]
            kept = as_functions(tools) if is_limited else [t for t in tools if t.keys() & {"function", "custom"}]
            fields["tools"] = tuple(kept)
            self.changes += [f"cannot run the tool {kind}, so it was not offered" for kind in hosted]
            if is_limited and isinstance(choice, dict) and "custom" in choice:
                fields["tool_choice"] = {"type": "function", "function": choice["custom"]}
        if quirks.NO_FORCING in needs and _is_forced(choice):
            fields["tool_choice"] = "auto"

    def _name_limit(self, body: Json, needs: set[str]) -> None:
        spec, spellings = self._spec, ("max_tokens", "max_completion_tokens")
        is_new = spec.max_tokens_field == spellings[1]
        if "max_tokens_field" not in spec.model_fields_set:
            is_callers = self.passes and self._prompt.native and spellings[1] in self._prompt.native.body
            is_new = bool(self._host.endswith(_OPENAI) or quirks.NEW_LIMIT_NAME in needs or is_callers)
        if limits := [body.pop(name) for name in spellings if body.get(name)]:
            body[spellings[is_new != ("other limit name" in needs)]] = limits[0]


def _fields(settings: Settings) -> Json:
    given = replace(settings, responses_body=None).given()
    return {**without(given, ["extra_body"]), **given.get("extra_body", {})}


def _is_forced(choice: object) -> bool:
    return choice in ("required", "any") or (isinstance(choice, dict) and choice.get("type") != "allowed_tools")


def _refuses_limit_name(said: str, body: Json) -> bool:
    if "max_completion_tokens" not in said:
        return False
    if "max_tokens" in body:
        return bool(re.search(r"instead|support|deprec", said))
    return "max_completion_tokens" in body and bool(_UNKNOWN.search(said))
