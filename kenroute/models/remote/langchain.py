"""A tier made of the caller's own LangChain chat model."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.ai import AIMessageChunk, add_ai_message_chunks
from langchain_core.output_parsers.openai_tools import make_invalid_tool_call, parse_tool_call
from langchain_core.runnables import Runnable

from kenroute.errors import InputError, KenrouteError, TierError, TooLong, Unsupported
from kenroute.models.backend import Backend, Generation, Prompt
from kenroute.models.remote import completions
from kenroute.models.remote.failures import StatusError, TimedOut, Unreachable, is_transient, kind_of, scrub
from kenroute.models.remote.reply import Reply
from kenroute.queries import Message

# What the providers' HTTP libraries raise when no connection was made, so that nothing can have been billed.
_NEVER_SENT = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror", "ClientConnectorError"}
# Each setting's names among the integrations' fields.
_FIELDS = {
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "max_new_tokens"),
    **{name: (name,) for name in ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")},
}
_STATUSES: dict[type, int] = {
    exceptions.ModelInvalidRequestError: 400,
    exceptions.ModelAuthenticationError: 401,
    exceptions.ModelPermissionDeniedError: 403,
    exceptions.ModelNotFoundError: 404,
    exceptions.ModelRateLimitError: 429,
}


class LangChainBackend(Backend):
    """Retries and timeouts are the model's own. Settings go on a shallow copy, so the caller's object never changes."""

    def __init__(self, chat_model: Runnable[Any, Any]) -> None:
        if not isinstance(chat_model, Runnable):
            raise InputError(f"a model override is a LangChain chat model, not {type(chat_model).__name__}")
        self._model = chat_model
        self._core = _core(chat_model)
        self._fields = getattr(type(self._core), "model_fields", {})
        found = {setting: [name for name in names if name in self._fields] for setting, names in _FIELDS.items()}
        self._field_of = {setting: names[0] for setting, names in found.items() if names}
        # An integration declares what its provider accepts. A model that declares nothing gets call arguments.
        generate = getattr(self._core, "_generate", None)
        parameters = inspect.signature(generate).parameters.values() if generate else ()
        self._by_argument = not self._field_of and any(p.kind is p.VAR_KEYWORD for p in parameters)
        names = (getattr(self._core, field, None) for field in ("model_name", "model", "model_id"))
        self.name: str = next((name for name in names if name and isinstance(name, str)), type(self._core).__name__)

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
        if prompt.capture.logprobs and "logprobs" in self._fields:
            changes["logprobs"] = True
        if reply.streamed and getattr(self._core, "stream_usage", True) is None:
            changes["stream_usage"] = True
        arguments: dict[str, Any] = {"stop": list(settings.stop)} if settings.stop else {}
        if self._by_argument:
            arguments |= wanted
        if settings.response_format:
            arguments["response_format"] = settings.response_format
        model = _with_fields(self._model, changes)
        if settings.tools:
            choice: Any = settings.tool_choice
            # LangChain's own spellings, which every integration translates.
            choice = "any" if choice == "required" else choice
            choice = choice.get("function", {}).get("name", choice) if isinstance(choice, dict) else choice
            options = {"tool_choice": choice, "parallel_tool_calls": settings.parallel_tool_calls}
            given = {name: value for name, value in options.items() if value is not None}
            bound = self._core.bind_tools(list(settings.tools), **given)
            if hasattr(bound, "kwargs"):  # as call arguments, they pass through the caller's own wrappers
                arguments |= bound.kwargs
            else:
                model = _with_fields(bound, changes)
        return model, arguments

    async def answer(self, prompt: Prompt) -> Generation:
        if refusal := self.refusal(prompt):
            raise refusal
        reply, messages = Reply(prompt, self.name), []
        async with reply.billed(), aclosing(self._outputs(reply)) as outputs:
            async for message in outputs:
                messages.append(message)
                reply.write(str(message.text))
                reply.logprobs += _logprobs(message)
                if reply.streamed and await reply.stopped():
                    break
            else:
                _complete(reply, messages)
            generation = reply.generation()
        lost = [] if self._by_argument else [name for name in _sampling(prompt) if name not in self._field_of]
        notes = (f"{self.name} has no field for {name}, so it was not applied" for name in lost)
        return replace(generation, warnings=(*generation.warnings, *notes))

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
                yield item
        finally:
            unwanted.set()
            if task:
                task.cancel()
        if item is not None:
            error = self._translated(item)
            reply.free = not reply.released and (isinstance(error, StatusError | TooLong) or _never_sent(item))
            raise error

    async def _acall(self, reply: Reply, send: Callable[[object], None]) -> None:
        """Sends each message or chunk, and then None or the error."""
        try:
            model, arguments = self._prepared(reply)
            messages = [_to_langchain(message) for message in reply.prompt.messages]
            if reply.streamed:
                async for chunk in model.astream(messages, **arguments):
                    send(_from_model(chunk))
            else:
                send(_from_model(await model.ainvoke(messages, **arguments)))
            send(None)
        except (Exception, asyncio.CancelledError) as error:
            send(error)

    def _call(self, reply: Reply, send: Callable[[object], None], unwanted: threading.Event) -> None:
        """The same on a thread, which a request past its deadline leaves behind."""
        try:
            model, arguments = self._prepared(reply)
            messages = [_to_langchain(message) for message in reply.prompt.messages]
            if reply.streamed:
                with closing(chunk for chunk in model.stream(messages, **arguments)) as chunks:
                    for chunk in chunks:
                        if unwanted.is_set():
                            break
                        send(_from_model(chunk))
            else:
                send(_from_model(model.invoke(messages, **arguments)))
            send(None)
        except BaseException as error:
            send(error)

    def _translated(self, error: BaseException) -> KenrouteError:
        said, code = str(error), getattr(error, "code", None)
        for value in getattr(self._core, "__dict__", {}).values():
            if hasattr(value, "get_secret_value"):
                said = scrub(said, str(value.get_secret_value()))
        message = f"{self.name} failed with {type(error).__name__}: {scrub(said, None)}"
        if isinstance(error, exceptions.ContextOverflowError) or code == "context_length_exceeded":
            return TooLong(f"{message}; shorten the prompt or add a tier with a larger context")
        known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status = getattr(error, "status_code", None) or next(known, 0)
        if isinstance(status, int) and status >= 400:
            return kind_of(status)(message, retryable=is_transient(status, f"{code} {error}"))
        # Each provider's client has its own classes for these two.
        for word, kind in (("Timeout", TimedOut), ("Connect", Unreachable)):
            if any(word in parent.__name__ for parent in type(error).__mro__):
                return kind(message, retryable=True)
        return TierError(message, retryable=bool(getattr(error, "is_retryable", False)))


def _never_sent(error: BaseException) -> bool:
    if any(kind.__name__ in _NEVER_SENT for kind in type(error).__mro__):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and _never_sent(cause)


def _sampling(prompt: Prompt) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(prompt.settings, name)) is not None}


def _core(model: Any) -> Any:
    """The chat model inside `bind`, `with_retry` and `with_fallbacks`."""
    inner = vars(model).get("bound", vars(model).get("runnable"))
    return _core(inner) if isinstance(inner, Runnable) else model


def _with_fields(model: Any, changes: dict[str, Any]) -> Any:
    """A shallow copy, which shares the model's clients. The model itself where nothing would differ."""
    for slot in ("bound", "runnable"):
        if isinstance(inner := vars(model).get(slot), Runnable):
            update = {slot: _with_fields(inner, changes)}
            if "kwargs" in vars(model):  # a bound argument would win over the field
                update["kwargs"] = {name: changes.get(name, value) for name, value in model.kwargs.items()}
            if "fallbacks" in vars(model):
                update["fallbacks"] = [_with_fields(fallback, changes) for fallback in model.fallbacks]
            return model.model_copy(update=update)
    fields = getattr(type(model), "model_fields", {})
    update = {name: value for name, value in changes.items() if name in fields and getattr(model, name) != value}
    return model.model_copy(update=update) if update else model


def _to_langchain(message: Message) -> BaseMessage:
    plain = message.to_openai()
    if message.role == "tool":
        return ToolMessage(plain["content"], tool_call_id=message.tool_call_id or "", name=message.name)
    if message.role != "assistant":
        return (HumanMessage if message.role == "user" else SystemMessage)(plain["content"], name=message.name)
    valid, invalid = [], []
    for call in plain.get("tool_calls", ()):
        try:
            valid.append(parse_tool_call(call))
        except exceptions.OutputParserException as error:
            invalid.append(make_invalid_tool_call(call, str(error)))
    return AIMessage(plain["content"], tool_calls=valid, invalid_tool_calls=invalid, name=message.name)


def _from_model(output: Any) -> AIMessage:
    if isinstance(output, str):  # a text-completion model
        return AIMessageChunk(content=output)
    if not isinstance(output, AIMessage):
        raise TypeError(f"it returned {type(output).__name__}, not an AIMessage; pass the chat model alone")
    return output


def _complete(reply: Reply, messages: list[Any]) -> None:
    """Add everything but the text and its log-probabilities, which have already been taken."""
    if not messages:
        raise TierError(f"{reply.name} ended its stream with no answer; try again", retryable=True)
    whole = add_ai_message_chunks(*messages) if len(messages) > 1 else messages[0]
    metadata = whole.response_metadata
    if whole.usage_metadata:
        reply.count(whole.usage_metadata["input_tokens"], whole.usage_metadata["output_tokens"])
    # A chunk's parsed calls are completed by guesswork where the JSON is cut, so its raw text comes first.
    calls = getattr(whole, "tool_call_chunks", None) or [*whole.tool_calls, *whole.invalid_tool_calls]
    message = {
        "tool_calls": [{"id": c["id"], "function": {"name": c["name"], "arguments": c["args"]}} for c in calls],
        "refusal": whole.additional_kwargs.get("refusal"),
    }
    names = ("finish_reason", "stop_reason", "done_reason", "stopReason")
    finish = next((metadata[name] for name in names if metadata.get(name)), None)
    # OpenAI's protocol always ends on a finish reason, but its client accepts a stream that just stops.
    openai = metadata.get("model_provider") == "openai" and "status" not in metadata
    if reply.streamed and openai and not finish:
        raise TierError(f"{reply.name} ended its stream before the answer was whole; try again", retryable=True)
    choice = {"message": message, "finish_reason": finish or metadata.get("status")}
    completions.read(reply, {"choices": [choice]}, whole=True)


def _logprobs(message: AIMessage) -> list[Any]:
    entries = message.response_metadata.get("logprobs")
    if isinstance(entries, dict):
        entries = entries.get("content")
    if not isinstance(entries, list):
        return []
    return [entry.get("logprob") if isinstance(entry, dict) else None for entry in entries]
