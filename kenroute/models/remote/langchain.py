"""The caller's own LangChain chat model as a back end."""

import asyncio
import contextvars
import inspect
import sys
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from kenroute.errors import BudgetError, InputError, KenrouteError, RemoteError, TooLong, Unsupported
from kenroute.messages.queries import BOOKKEEPING_FIELDS
from kenroute.models.backend import Backend, Generation, Prompt
from kenroute.models.remote import state
from kenroute.models.remote.apis import completions
from kenroute.models.remote.billing.attempts import Billing
from kenroute.models.remote.failures import RateLimited, StatusError, TimedOut, Unreachable, scrub, status_error
from kenroute.models.remote.langchain_copies import (
    core_of,
    has_fallbacks,
    own_fields,
    own_retries,
    trying_once,
    with_fields,
)
from kenroute.models.remote.langchain_messages import from_model, read_end, read_piece, to_langchain
from kenroute.models.remote.lessons import Learned, Lessons
from kenroute.models.remote.pacing import LONGEST_WAIT, MOST_LIMITS, Pace, backoff
from kenroute.models.remote.replies.reply import Reply
from kenroute.storage import digest

# What the providers' HTTP libraries raise when no connection was made, so that nothing can have been billed.
_NEVER_SENT = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror", "ClientConnectorError"}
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


class LangChainBackend(Backend):
    """Settings go on a shallow copy, so the caller's object never changes.

    Retries and timeouts are the model's own. Under a cap its retries are made here, so that each is reserved.
    """

    def __init__(self, chat_model: Runnable[Any, Any]) -> None:
        if not isinstance(chat_model, Runnable):
            raise InputError(f"a model override is a LangChain chat model, not {type(chat_model).__name__}")
        self._model = chat_model
        self._core = core_of(chat_model)
        self._fields = getattr(type(self._core), "model_fields", {})
        found = {setting: [name for name in names if name in self._fields] for setting, names in _FIELDS.items()}
        self._field_of = {setting: names[0] for setting, names in found.items() if names}
        # An integration declares what its provider accepts. A model that declares nothing gets call arguments.
        generate = getattr(self._core, "_generate", None)
        parameters = inspect.signature(generate).parameters.values() if generate else ()
        self._by_argument = not self._field_of and any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.name, url = sold_as(chat_model)
        self._maker = digest([type(self._core).__name__, url, self.name])[:8]
        self._billing = Billing(self.name, url, own_fields(chat_model))
        self._learned = Learned()
        # By loop, since a fork starts a new one.
        self._paces: dict[object, Pace] = defaultdict(partial(Pace, sys.maxsize, retries=0, cooldown=30))

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        profile = getattr(self._core, "profile", None) or {}
        binds = getattr(type(self._core), "bind_tools", None) not in (None, BaseChatModel.bind_tools)
        if prompt.settings.tools and (not binds or profile.get("tool_calling") is False):
            return Unsupported(f"{self.name} takes no tools")
        images = any(part["type"] == "image_url" for message in prompt.messages for part in message.media)
        if images and profile.get("image_inputs") is False:
            return Unsupported(f"{self.name} takes no images")
        if prompt.settings.response_format and not self._takes_response_format():
            return Unsupported(f"{self.name} takes no response_format; ask for structured output through a tool")
        return None

    def _takes_response_format(self) -> bool:
        """Integrations that speak OpenAI's form offer a JSON mode. Others might drop the argument silently."""
        method = getattr(type(self._core), "with_structured_output", None)
        option = inspect.signature(method).parameters.get("method") if method else None
        return "response_format" in self._fields or (option is not None and "json_mode" in str(option.annotation))

    def _prepared(self, reply: Reply) -> tuple[Runnable[Any, Any], dict[str, Any]]:
        prompt = reply.prompt
        settings, wanted = prompt.settings, _sampling(prompt)
        changes = {self._field_of[setting]: value for setting, value in wanted.items() if setting in self._field_of}
        if (getattr(self._core, "profile", None) or {}).get("temperature") is False:
            changes.pop("temperature", None)  # reasoning models refuse even the policy's default
        if settings.extra_body and "extra_body" in self._fields:
            changes["extra_body"] = {**(self._core.extra_body or {}), **settings.extra_body}
        if prompt.capture.logprobs and "logprobs" in self._fields:
            changes["logprobs"] = True
        if reply.streamed and getattr(self._core, "stream_usage", True) is None:
            changes["stream_usage"] = True
        arguments: dict[str, Any] = {"stop": list(settings.stop)} if settings.stop else {}
        if self._by_argument:
            arguments |= {**wanted, **(settings.extra_body or {})}
        if settings.response_format:
            arguments["response_format"] = settings.response_format
        if "max_tokens" in wanted:  # a limit that is bound under another of its names would win
            changes |= dict.fromkeys(own_fields(self._model).keys() & _FIELDS["max_tokens"], settings.max_tokens)
        given_model = trying_once(self._model) if prompt.cap else self._model
        model = with_fields(given_model, changes)
        if settings.tools:
            choice: Any = settings.tool_choice
            # LangChain's own spellings, which every integration translates.
            choice = "any" if choice == "required" else choice
            choice = choice.get("function", {}).get("name", choice) if isinstance(choice, dict) else choice
            options = {"tool_choice": choice, "parallel_tool_calls": settings.parallel_tool_calls}
            given = {name: value for name, value in options.items() if value is not None}
            bound = core_of(given_model).bind_tools(list(settings.tools), **given)
            if hasattr(bound, "kwargs"):  # as call arguments, they pass through the caller's own wrappers
                arguments |= bound.kwargs
            else:
                model = with_fields(bound, changes)
        return model, arguments

    async def answer(self, prompt: Prompt) -> Generation:
        if refusal := self.refusal(prompt):
            raise refusal
        if prompt.cap and not (self._by_argument or "max_tokens" in self._field_of):
            raise BudgetError(f"no spend cap can hold, since {self.name} takes no token limit; use a model that does")
        addressed = replace(prompt, messages=state.addressed(prompt, self._maker))
        lessons = self._learned.lessons_for(prompt)
        pace = self._paces[asyncio.get_running_loop()]
        ticket, limits = next(pace.tickets), 0
        retries, most_retries = 0, own_retries(self._model) if prompt.cap else 0
        while True:
            sent, refused = self._without_ours(addressed, lessons), dict(lessons.left_out)
            reply = self._billing.reply_to(sent, self._own_limit())
            # A caller who waits has had the model's own retries, and takes the next route. A batch slows down.
            async with pace.turn(prompt.call, ticket) if prompt.call.in_batch else nullcontext():
                began = time.monotonic()
                try:
                    generation = await self._billing.attempt(reply, self._attempt)
                    pace.succeeded()
                    self._learned.helped(prompt, lessons)
                    break
                except RemoteError as error:
                    if isinstance(error, RateLimited):
                        pace.limited(error, began)
                        limits += 1
                        if not reply.released and limits <= MOST_LIMITS and pace.can_wait(prompt.call):
                            continue
                    elif isinstance(error, StatusError):
                        given = _sampling(sent) | ({"logprobs": True} if sent.capture.logprobs else {})
                        lessons.note(error)
                        lessons.leave_out(error.said, reply.prompt, given)
                        if reply.free and lessons.left_out != refused:
                            continue
                    pause = backoff(retries) if error.retry_after is None else error.retry_after
                    is_late = pause > min(LONGEST_WAIT[prompt.call.in_batch], prompt.call.remaining())
                    if not error.retryable or reply.released or retries >= most_retries or is_late:
                        raise
            await asyncio.sleep(pause)
            retries += 1
        generation = replace(generation, warnings=(*generation.warnings, *self._unapplied(sent)))
        return state.marked(generation, self._maker, prompt)

    def _unapplied(self, sent: Prompt) -> list[str]:
        lost = [name for name in _sampling(sent) if name not in self._field_of]
        if "extra_body" not in self._fields:
            lost += [name for name in sent.settings.extra_body or () if name not in BOOKKEEPING_FIELDS]
        notes = []
        if not self._by_argument:
            notes += [f"{self.name} has no field for {name}, so it was not applied" for name in lost]
        if sent.cap and has_fallbacks(self._model):
            notes.append(f"the fallbacks of {self.name} are not used under a spend cap; give each a route of its own")
        return notes

    def _without_ours(self, prompt: Prompt, lessons: Lessons) -> Prompt:
        """A default of ours gives way to the model's own setting, and to its provider's refusal."""
        unwanted: dict[str, Any] = {
            name: None
            for name, value in _sampling(prompt).items()
            if (name in prompt.defaults and self._own(name) is not None) or lessons.is_left_out(prompt, name, value)
        }
        if lessons.is_left_out(prompt, "logprobs", True):
            prompt = replace(prompt, capture=replace(prompt.capture, logprobs=False))
        return replace(prompt, settings=replace(prompt.settings, **unwanted)) if unwanted else prompt

    def _own_limit(self) -> int | None:
        limit = self._own("max_tokens") or getattr(self._core, self._field_of.get("max_tokens", ""), None)
        return limit if isinstance(limit, int) and limit > 0 else None

    def _own(self, setting: str) -> Any:
        """What the model's owner set, by `bind` or on the model."""
        model: Any = self._model
        while model is not self._core:
            bound = vars(model).get("kwargs", {})
            if found := [bound[name] for name in _FIELDS[setting] if name in bound]:
                return found[0]
            model = vars(model).get("bound", vars(model).get("runnable"))
        field = self._field_of.get(setting)
        return getattr(model, field) if field and field in model.model_fields_set else None

    async def _attempt(self, reply: Reply) -> Generation:
        messages = []
        async with aclosing(self._outputs(reply)) as outputs:
            async for message in outputs:
                messages.append(message)
                read_piece(reply, message)
                if reply.streamed and await reply.stopped():
                    break
            if not reply.finish:
                read_end(reply, messages)
            return reply.generation()

    async def _outputs(self, reply: Reply) -> AsyncGenerator[AIMessage, None]:
        """The model runs as its owner would run it: on an async caller's loop, to which its clients are tied, and
        for a blocking caller on a thread."""
        loop, inbox, unwanted = asyncio.get_running_loop(), asyncio.Queue[Any](), threading.Event()

        def send(item: object) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, item)

        # An empty context keeps the caller's callbacks out: they would count usage twice and see rejected drafts.
        apart, task = contextvars.Context().run, None
        caller_loop = reply.prompt.call.caller_loop
        if caller_loop and caller_loop.is_running():
            task = apart(asyncio.run_coroutine_threadsafe, self._acall(reply, send), caller_loop)
        else:
            work = (self._call, reply, send, unwanted)
            threading.Thread(target=apart, args=work, name="kenroute-model", daemon=True).start()
        try:
            while isinstance(item := await inbox.get(), AIMessage):
                reply.heard = True
                yield item
        finally:
            unwanted.set()
            if task:
                task.cancel()
        if item is not None:
            # OpenAI's client raises where structured output was cut off or filtered. The reply is inside the error.
            completion: Any = getattr(item, "completion", None)
            if hasattr(completion, "model_dump") and not reply.has_output:
                completions.read(reply, completion.model_dump(warnings=False), whole=True)
                reply.state.clear()
                return
            error = self._translated(item, reply.prompt)
            is_refused = isinstance(error, StatusError | Unsupported) and not reply.heard
            reply.free = not reply.has_output and (is_refused or _never_sent(item))
            raise error

    async def _acall(self, reply: Reply, send: Callable[[object], None]) -> None:
        """Sends each message or chunk, and then None or the error."""
        try:
            model, arguments = self._prepared(reply)
            messages = [to_langchain(message) for message in reply.prompt.messages]
            if reply.streamed:
                async for chunk in model.astream(messages, **arguments):
                    send(from_model(chunk))
            else:
                send(from_model(await model.ainvoke(messages, **arguments)))
            send(None)
        except (Exception, asyncio.CancelledError) as error:
            send(error)

    def _call(self, reply: Reply, send: Callable[[object], None], unwanted: threading.Event) -> None:
        """The same on a thread, which a request past its deadline leaves behind."""
        try:
            model, arguments = self._prepared(reply)
            messages = [to_langchain(message) for message in reply.prompt.messages]
            if reply.streamed:
                with closing(chunk for chunk in model.stream(messages, **arguments)) as chunks:
                    for chunk in chunks:
                        if unwanted.is_set():
                            break
                        send(from_model(chunk))
            else:
                send(from_model(model.invoke(messages, **arguments)))
            send(None)
        except BaseException as error:
            send(error)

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


def _sampling(prompt: Prompt) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(prompt.settings, name)) is not None}
