"""The router as a LangChain chat model."""

import uuid
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import CONFIG_KEYS, var_child_runnable_config
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict, Field, PrivateAttr

from kenroute.default.escalating import LARGE
from kenroute.errors import InputError, known
from kenroute.integrations.chat_messages import Abstained, langchain_errors, last_chunk, text_chunk, to_result
from kenroute.integrations.chat_profile import profile_of
from kenroute.integrations.chat_schemas import json_schema_format, openai_tool_choice, parse_structured
from kenroute.messages.queries import BOOKKEEPING_FIELDS, Query, parse_query, parse_settings
from kenroute.models.remote.tokens import estimate_tokens
from kenroute.policies.schema import Policy
from kenroute.records import Decision, not_null, without
from kenroute.router.events import AnswerStream
from kenroute.router.router import Router
from kenroute.storage import digest

_SETTINGS = (
    *("temperature", "max_tokens", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "extra_body"),
)
# OpenAI's other request fields, which a call may give by name. Any further ones go in extra_body.
_PASSED_ON = (*BOOKKEEPING_FIELDS, "verbosity", "logit_bias", "logprobs", "top_logprobs", "web_search_options")
_CONFIG = "kenroute_config"  # the argument that carries a call's config past LangChain, which does not hand it on
_METHODS = ("function_calling", "json_schema", "json_mode")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _with_config(method: _Method) -> _Method:
    """Hands a call's config on, for the retrievers. Tracers record every argument, so it goes inside a function."""

    @wraps(method)
    def call(self: "ChatRouter", input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if self._retrieves and config:
            kwargs.setdefault(_CONFIG, lambda: config)
        return method(self, input, config, **kwargs)

    return cast(_Method, call)


class ChatRouter(BaseChatModel):
    """Routes each call by a policy. A reply's `response_metadata["kenroute"]` holds the Result as a dict.

    `escalate_to` is a chat model or a model's name, `retriever` any retriever, and `local` another local model.
    `models` and `retrievers` replace the policy's entries of the same names with LangChain objects.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    policy: str | Path | None = None  # a file, or a ready policy's name
    local: str | Path | None = None
    escalate_to: Any = Field(None, exclude=True, repr=False)
    retriever: Any = Field(None, exclude=True, repr=False)
    models: dict[str, Any] | None = Field(None, exclude=True, repr=False)
    retrievers: dict[str, Any] | None = Field(None, exclude=True, repr=False)
    docs: str | Path | Sequence[str | Path] | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] | str | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    reasoning_effort: str | None = None
    extra_body: dict[str, Any] | None = Field(None, repr=False)
    stream_usage: bool | None = None  # a stream always ends with its usage
    timeout: float | None = Field(None, gt=0)  # replaces limits.deadline_seconds
    max_retries: int | None = Field(None, ge=0, le=10)  # replaces each URL model's retries
    streaming: bool = False

    _router: Router = PrivateAttr()
    _policy_hash: str = PrivateAttr()
    _parts_hash: str = PrivateAttr()

    def __init__(self, **arguments: Any) -> None:
        # One of LangChain's standard arguments, but a single key must not go to several providers.
        if arguments.pop("api_key", None) is not None:
            warnings.warn("ChatRouter does not use api_key; give each model an api_key_env in the policy", stacklevel=2)
        if "max_completion_tokens" in arguments:
            arguments["max_tokens"] = arguments.pop("max_completion_tokens")
        for name in arguments:
            known(name, "argument of ChatRouter", type(self).model_fields)
        if (
            arguments.get("retrievers") or arguments.get("retriever") is not None
        ):  # what they find may depend on who asks, which no cache key shows
            if arguments.get("cache") not in (None, False):
                warnings.warn("ChatRouter does not use a cache together with your retrievers", stacklevel=2)
            arguments["cache"] = False
        super().__init__(**arguments)
        parse_settings(self._defaults)
        self._router = Router(
            self.policy,
            local=self.local,
            escalate_to=self.escalate_to,
            retriever=self.retriever,
            models=self.models,
            retrievers=self.retrievers,
            docs=self.docs,
            timeout=self.timeout,
            max_retries=self.max_retries,
        )
        self._policy_hash, self._parts_hash = self._router.policy.hash, self._parts(self._router.policy)
        if self.profile is None:
            self.profile = profile_of(self._router.policy, self._supplied)

    @property
    def _supplied(self) -> dict[str, Any]:
        is_object = not isinstance(self.escalate_to, str | None)
        return (self.models or {}) | ({LARGE: self.escalate_to} if is_object else {})

    @property
    def _retrieves(self) -> bool:
        return bool(self.retrievers) or self.retriever is not None

    def _parts(self, policy: Policy) -> str:
        """What shapes an answer beside the policy. Parts that cannot be described never share a cache entry."""
        files = [policy.gate.profile, *(spec.index for spec in policy.retrievers.values())]
        models = self._supplied
        if self._retrieves or self.docs or not all(isinstance(model, BaseChatModel) for model in models.values()):
            return uuid.uuid4().hex
        stamps = [(path, path.stat().st_mtime_ns) for path in files if path and path.exists()]
        return digest([stamps, {name: model._get_llm_string() for name, model in models.items()}])

    @property
    def router(self) -> Router:
        """The Router underneath, which shares this object's loaded models and spend caps."""
        return self._router

    def gate(self) -> Runnable[LanguageModelInput, Decision]:
        """The gate alone: takes what `invoke` takes, gives a Decision and generates nothing."""

        def decide(given: LanguageModelInput, **settings: Any) -> Decision:
            with self._asking(given, **settings) as (query, _):
                return self._router.decide(query)

        async def adecide(given: LanguageModelInput, **settings: Any) -> Decision:
            with self._asking(given, **settings) as (query, _):
                return await self._router.adecide(query)

        return RunnableLambda(decide, adecide, name="kenroute_gate")

    invoke = _with_config(BaseChatModel.invoke)
    stream = _with_config(BaseChatModel.stream)
    astream = _with_config(BaseChatModel.astream)
    stream_events = _with_config(BaseChatModel.stream_events)
    astream_events = _with_config(BaseChatModel.astream_events)
    _ainvoke = _with_config(BaseChatModel.ainvoke)

    async def ainvoke(self, *arguments: Any, **kwargs: Any) -> AIMessage:
        """Spelt out, since LangChain tells an async function from others by inspecting it."""
        return await self._ainvoke(*arguments, **kwargs)

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, strict: bool | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Routes whose model takes no tools are skipped."""
        definitions = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        if choice := openai_tool_choice(tool_choice, definitions):
            kwargs["tool_choice"] = choice
        return self.bind(tools=definitions, **kwargs)

    def with_structured_output(
        self,
        schema: Any = None,
        *,
        include_raw: bool = False,
        method: str = "function_calling",
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Gives one whole object. An abstention raises langchain-core's ModelRefusalError."""
        known(method, "method", _METHODS)
        if schema is None and method != "json_mode":
            raise InputError(f"method '{method}' needs a schema; give one, or use method='json_mode'")
        kwargs["ls_structured_output_format"] = {"kwargs": {"method": method, "strict": strict}, "schema": schema}
        if method == "function_calling":
            model = self.bind_tools([schema], tool_choice="any", strict=strict, **kwargs)
        else:
            form = json_schema_format(schema, strict) if method == "json_schema" else {"type": "json_object"}
            model = self.bind(response_format=form, **kwargs)

        def parse(message: AIMessage) -> Any:
            if not include_raw:
                return parse_structured(message, schema, method)
            try:
                return {"raw": message, "parsed": parse_structured(message, schema, method), "parsing_error": None}
            except (ValueError, Abstained) as error:
                return {"raw": message, "parsed": None, "parsing_error": error}

        return model | RunnableLambda(parse)

    def get_num_tokens(self, text: str) -> int:
        """An estimate, since the models have different tokenizers. The base class would download GPT-2's."""
        return len(self.custom_get_token_ids(text)) if self.custom_get_token_ids else estimate_tokens(text)

    def get_token_ids(self, text: str) -> list[int]:
        if self.custom_get_token_ids is None:
            raise InputError("a router's models have different tokenizers; pass custom_get_token_ids to choose one")
        return self.custom_get_token_ids(text)

    def _generate(self, *arguments: Any, **kwargs: Any) -> ChatResult:
        with self._asking(*arguments, **kwargs) as (query, route):
            return to_result(self._router.ask(query, route=route))

    async def _agenerate(self, *arguments: Any, **kwargs: Any) -> ChatResult:
        with self._asking(*arguments, **kwargs) as (query, route):
            return to_result(await self._router.aask(query, route=route))

    def _stream(self, *arguments: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        with self._streaming(*arguments, **kwargs) as stream:
            yield from map(text_chunk, stream)
            yield last_chunk(stream.result)

    async def _astream(self, *arguments: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        with self._streaming(*arguments, **kwargs) as stream:
            async for text in stream:
                yield text_chunk(text)
            yield last_chunk(stream.result)

    @contextmanager
    def _streaming(self, *arguments: Any, **kwargs: Any) -> Iterator[AnswerStream]:
        """The call's config is set only while the stream opens, since the caller's code runs between its chunks."""
        with self._asking(*arguments, **kwargs) as (query, route):
            stream = self._router.stream(query, route=route)
        with langchain_errors(), closing(stream):
            yield stream

    @contextmanager
    def _asking(
        self, messages: LanguageModelInput, run_manager: Any = None, route: str | None = None, **given: Any
    ) -> Iterator[tuple[Query, str | None]]:
        """A call's query and the route that it pins, under its config and with LangChain's errors."""
        with langchain_errors(), _configured(given.pop(_CONFIG, dict)()):
            try:
                listed = self._convert_input(messages).to_messages()
            except (ValueError, NotImplementedError) as error:
                raise InputError(str(error)) from None
            yield parse_query(listed, **self._settings(given)), route

    def _settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """A call's own settings over the constructor's."""
        settings = self._defaults | given
        if settings["stop"] is None:  # LangChain always passes it
            settings["stop"] = self.stop
        for name in ("stream", "stream_usage", "ls_structured_output_format"):
            settings.pop(name, None)
        others = {name: settings.pop(name) for name in _PASSED_ON if name in settings}
        if others:
            settings["extra_body"] = {**(settings["extra_body"] or {}), **others}
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = settings.pop("max_completion_tokens")
        if isinstance(settings.get("response_format"), type):
            settings["response_format"] = json_schema_format(settings["response_format"])
        return not_null(settings)

    @property
    def _defaults(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    @property
    def _llm_type(self) -> str:
        return "kenroute"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """LangChain's cache key, which tracers also see. What might hold a secret goes in as a hash."""
        settings = self._defaults | {"extra_body": self.extra_body and digest(self.extra_body)}
        return {"policy_hash": self._policy_hash, "parts_hash": self._parts_hash, "default_settings": settings}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        words = stop or self.stop
        params = super()._get_ls_params([words] if isinstance(words, str) else words, **kwargs)
        params["ls_provider"] = "kenroute"
        params.setdefault("ls_model_name", Path(self.policy or "default").stem)
        return params


@contextmanager
def _configured(given: dict[str, Any]) -> Iterator[None]:
    """A retriever finds the call's config where it finds a chain's, and over it."""
    config: Any = dict(var_child_runnable_config.get() or {})
    # LangChain takes any key that it does not know for a configurable one.
    loose = without(given, CONFIG_KEYS)
    config["configurable"] = {**(config.get("configurable") or {}), **loose, **(given.get("configurable") or {})}
    config["metadata"] = {**(config.get("metadata") or {}), **(given.get("metadata") or {})}
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
