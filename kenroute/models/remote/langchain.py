"""The caller's own LangChain chat model as a back end."""

import asyncio
import contextvars
import inspect
import sys
import threading
from dataclasses import replace
from typing import Any

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable

from kenroute.errors import BudgetError, InputError, KenrouteError, RemoteError, TooLong, Unsupported
from kenroute.messages.queries import BOOKKEEPING_FIELDS
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.apis import completions
from kenroute.models.remote.attempts import AttemptingBackend
from kenroute.models.remote.billing.bill import BillingTerms
from kenroute.models.remote.failures import StatusError, TimedOut, Unreachable, scrub, status_error
from kenroute.models.remote.langchain_copies import (
    core_of,
    has_fallbacks,
    own_fields,
    own_retries,
    trying_once,
    with_fields,
)
from kenroute.models.remote.langchain_messages import from_model, read_end, read_piece, to_langchain
from kenroute.models.remote.lessons import Lessons
from kenroute.models.remote.replies.reply import Reply
from kenroute.records import not_null
from kenroute.storage import digest

# What the providers' HTTP libraries raise when no connection was made, so that nothing can have been billed.
_NEVER_SENT = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror", "ClientConnectorError"}
_COOLDOWN_SECONDS = 30  # after a rate limit that is too long to wait out
# Each setting's names among the integrations' fields.
_FIELDS = {
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "max_new_tokens"),
    **{name: (name,) for name in ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")},
    "reasoning_effort": ("reasoning_effort", "effort", "thinking_level"),
}
_STATUSES: dict[type, int] = {
    exceptions.ModelInvalidRequestError: 400,
    exceptions.ModelAuthenticationError: 401,
    exceptions.ModelPermissionDeniedError: 403,
    exceptions.ModelNotFoundError: 404,
    exceptions.ModelRateLimitError: 429,
}


class LangChainBackend(AttemptingBackend):
    """Settings go on a shallow copy, so the caller's object never changes.

    Retries and timeouts are the model's own. Under a cap its retries are made here, so that each is reserved.
    """

    retries_itself = True

    def __init__(self, chat_model: Runnable[Any, Any]) -> None:
        if not isinstance(chat_model, Runnable):
            raise InputError(f"a model override is a LangChain chat model, not {type(chat_model).__name__}")
        self._model = chat_model
        self._core = core_of(chat_model)
        self._profile = getattr(self._core, "profile", None) or {}
        self._fields = getattr(type(self._core), "model_fields", {})
        self._field_of: dict[str, str] = {}
        for setting, names in _FIELDS.items():
            for name in names:
                if name in self._fields:
                    self._field_of.setdefault(setting, name)
        # An integration declares what its provider accepts. A model that declares nothing gets call arguments.
        generate = getattr(self._core, "_generate", None)
        parameters = inspect.signature(generate).parameters.values() if generate else ()
        self._by_argument = not self._field_of and any(p.kind is p.VAR_KEYWORD for p in parameters)
        name, url = sold_as(chat_model)
        maker = digest([type(self._core).__name__, url, name])[:8]
        fields = own_fields(chat_model)
        # What the model's owner set, by `bind` or on the model.
        limits = [*map(fields.get, _FIELDS["max_tokens"]), getattr(self._core, self._field_of.get("max_tokens", ""), 0)]
        own_limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), 0)
        terms = BillingTerms(name, url, fields, limit=own_limit)
        super().__init__(terms, maker, name, own_retries(chat_model), sys.maxsize, _COOLDOWN_SECONDS)

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        binds = getattr(type(self._core), "bind_tools", None) not in (None, BaseChatModel.bind_tools)
        if prompt.settings.tools and (not binds or self._profile.get("tool_calling") is False):
            return Unsupported(f"{self.name} takes no tools")
        images = any(part["type"] == "image_url" for part in prompt.media)
        if images and self._profile.get("image_inputs") is False:
            return Unsupported(f"{self.name} takes no images")
        if prompt.settings.response_format and not self._takes_response_format():
            return Unsupported(f"{self.name} takes no response_format; ask for structured output through a tool")
        return None

    def _takes_response_format(self) -> bool:
        """Integrations that speak OpenAI's form offer a JSON mode. Others might drop the argument silently."""
        method = getattr(type(self._core), "with_structured_output", None)
        option = inspect.signature(method).parameters.get("method") if method else None
        return "response_format" in self._fields or (option is not None and "json_mode" in str(option.annotation))

    def _prepared(self, reply: Reply, lessons: Lessons) -> tuple[Runnable[Any, Any], list[BaseMessage], dict[str, Any]]:
        prompt, settings = reply.prompt, reply.prompt.settings
        wanted = lessons.kept(prompt, _offered(prompt))
        if prompt.cap:
            wanted["max_tokens"] = reply.limit
        changes = {self._field_of[setting]: value for setting, value in wanted.items() if setting in self._field_of}
        if wanted.pop("logprobs", False) and "logprobs" in self._fields:
            changes["logprobs"] = True
        if self._profile.get("temperature") is False:
            changes.pop("temperature", None)  # reasoning models refuse even the policy's
        if settings.extra_body and "extra_body" in self._fields:
            changes["extra_body"] = {**(self._core.extra_body or {}), **settings.extra_body}
        if reply.streamed and getattr(self._core, "stream_usage", True) is None:
            changes["stream_usage"] = True
        arguments: dict[str, Any] = {"stop": list(settings.stop)} if settings.stop else {}
        if self._by_argument:
            arguments |= {**wanted, **(settings.extra_body or {})}
        if settings.response_format:
            arguments["response_format"] = settings.response_format
        if "max_tokens" in wanted:  # a limit that is bound under another of its names would win
            changes |= dict.fromkeys(self._terms.fields.keys() & _FIELDS["max_tokens"], reply.limit)
        given_model = trying_once(self._model) if prompt.cap else self._model
        model = with_fields(given_model, changes)
        if settings.tools:
            choice: Any = settings.tool_choice
            # LangChain's own spellings, which every integration translates.
            if choice == "required":
                choice = "any"
            elif isinstance(choice, dict):
                choice = choice.get("function", {}).get("name", choice)
            options = {"tool_choice": choice, "parallel_tool_calls": settings.parallel_tool_calls}
            given = not_null(options)
            bound = core_of(given_model).bind_tools(list(settings.tools), **given)
            if hasattr(bound, "kwargs"):  # as call arguments, they pass through the caller's own wrappers
                arguments |= bound.kwargs
            else:
                model = with_fields(bound, changes)
        return model, list(map(to_langchain, prompt.messages)), arguments

    async def answer(self, prompt: Prompt) -> Generation:
        if prompt.cap and not (self._by_argument or "max_tokens" in self._field_of or self.refusal(prompt)):
            raise BudgetError(f"no spend cap can hold, since {self.name} takes no token limit; use a model that does")
        answer = await super().answer(prompt)
        lost = [name for name in _offered(prompt) if name in _FIELDS and name not in self._field_of]
        if "extra_body" not in self._fields:
            lost += [name for name in prompt.settings.extra_body or () if name not in BOOKKEEPING_FIELDS]
        notes = list(answer.warnings)
        if not self._by_argument:
            notes += [f"{self.name} has no field for {name}, so it was not applied" for name in lost]
        if prompt.cap and has_fallbacks(self._model):
            notes.append(f"the fallbacks of {self.name} are not used under a spend cap; give each a route of its own")
        return replace(answer, warnings=tuple(notes))

    def _learn(self, refusal: StatusError, reply: Reply, lessons: Lessons) -> bool:
        sent = lessons.kept(reply.prompt, _offered(reply.prompt))
        lessons.leave_out(refusal.said, reply.prompt, sent)
        return lessons.kept(reply.prompt, sent) != sent

    async def _send(self, reply: Reply, lessons: Lessons) -> None:
        """The model runs as its owner would run it: on an async caller's loop, to which its clients are tied, and
        for a blocking caller on a thread, which a request past its deadline leaves behind."""
        loop, inbox, unwanted = asyncio.get_running_loop(), asyncio.Queue[Any](), threading.Event()

        def send(item: object) -> None:
            """Each message or chunk, and then None or the error."""
            loop.call_soon_threadsafe(inbox.put_nowait, item)

        async def acall() -> None:
            try:
                model, messages, arguments = self._prepared(reply, lessons)
                if reply.streamed:
                    async for chunk in model.astream(messages, **arguments):
                        send(from_model(chunk))
                else:
                    send(from_model(await model.ainvoke(messages, **arguments)))
                send(None)
            except (Exception, asyncio.CancelledError) as error:
                send(error)

        def call() -> None:
            try:
                model, messages, arguments = self._prepared(reply, lessons)
                if reply.streamed:
                    for chunk in model.stream(messages, **arguments):
                        if unwanted.is_set():
                            break  # which drops the stream, and so closes it
                        send(from_model(chunk))
                else:
                    send(from_model(model.invoke(messages, **arguments)))
                send(None)
            except BaseException as error:
                send(error)

        # An empty context keeps the caller's callbacks out: they would count usage twice and see rejected drafts.
        apart, task = contextvars.Context().run, None
        caller_loop = reply.prompt.call.caller_loop
        if caller_loop and caller_loop.is_running():
            task = apart(asyncio.run_coroutine_threadsafe, acall(), caller_loop)
        else:
            threading.Thread(target=apart, args=[call], name="kenroute-model", daemon=True).start()
        messages = []
        try:
            while isinstance(item := await inbox.get(), AIMessage):
                reply.heard = True
                messages.append(item)
                read_piece(reply, item)
                if reply.streamed and await reply.stopped():
                    return
        finally:
            unwanted.set()
            if task:
                task.cancel()
        if item is None:
            return read_end(reply, messages)
        # OpenAI's client raises where structured output was cut off or filtered. The reply is inside the error.
        completion: Any = getattr(item, "completion", None)
        if hasattr(completion, "model_dump") and not reply.has_output:
            completions.read(reply, completion.model_dump(warnings=False), whole=True)
            return reply.state.clear()
        error = self._translated(item, reply.prompt)
        is_refused = isinstance(error, StatusError | Unsupported) and not reply.heard
        reply.free = not reply.has_output and (is_refused or _never_sent(item))
        raise error

    def _translated(self, error: BaseException, prompt: Prompt) -> KenrouteError:
        said, code = str(error), getattr(error, "code", None)
        for value in getattr(self._core, "__dict__", {}).values():
            if hasattr(value, "get_secret_value"):
                said = scrub(said, str(value.get_secret_value()))
        message = f"{self.name} failed with {type(error).__name__}: {scrub(said, None)}"
        if isinstance(error, exceptions.ContextOverflowError) or code == "context_length_exceeded":
            return TooLong(f"{message}; shorten the prompt or add a model with a larger context")
        known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status = getattr(error, "status_code", None) or next(known, 0)
        if isinstance(status, int) and status >= 400:
            headers = getattr(getattr(error, "response", None), "headers", None) or {}
            return status_error(self.name, status, headers, {"message": said, "code": code}, None, prompt)
        # Each provider's client has its own classes for these two.
        for word, kind in (("Timeout", TimedOut), ("Connect", Unreachable)):
            if any(word in parent.__name__ for parent in type(error).__mro__):
                return kind(message, retryable=True)
        return RemoteError(message, retryable=bool(getattr(error, "is_retryable", False)))


def sold_as(chat_model: Any) -> tuple[str, str | None]:
    """The model's name and its server's URL, as far as its integration shows them."""
    core = core_of(chat_model) if isinstance(chat_model, Runnable) else chat_model

    def first(*fields: str) -> str | None:
        return next((value for field in fields if isinstance(value := getattr(core, field, None), str) and value), None)

    url = first("openai_api_base", "azure_endpoint", "anthropic_api_url", "api_base", "base_url")
    return first("model_name", "model", "model_id") or type(core).__name__, url


def _never_sent(error: BaseException) -> bool:
    if any(kind.__name__ in _NEVER_SENT for kind in type(error).__mro__):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and _never_sent(cause)


def _offered(prompt: Prompt) -> dict[str, Any]:
    given = {name: value for name in _FIELDS if (value := getattr(prompt.settings, name)) is not None}
    return given | {"logprobs": True} if prompt.capture.logprobs else given
