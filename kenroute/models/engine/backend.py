"""A model in this process as a back end. Its tokenizer and its weights are each loaded on first use, once."""

import asyncio
import threading
from abc import ABC, abstractmethod

from kenroute.concurrency import in_thread
from kenroute.errors import KenrouteError, Unsupported
from kenroute.models.backend import Backend, Generation, Prompt
from kenroute.models.chat.chat_format import ChatFormat, Ids
from kenroute.models.chat.tools import grammar_for
from kenroute.models.engine.engine import Engine
from kenroute.models.loading.cache import shared
from kenroute.models.specs import ModelSpec
from kenroute.records import Usage


class EngineBackend(Backend, ABC):
    def __init__(self, name: str, spec: ModelSpec) -> None:
        self.name = name
        self._weights_key = spec.model_dump_json(exclude={"price", "parameters"})  # equal keys share an engine
        self._chat: ChatFormat | None = None
        self._engine: Engine | None = None
        self._load: asyncio.Task[Engine] | None = None  # the rows that arrive during a load all wait for this
        self._lock = threading.Lock()

    @abstractmethod
    def _new_chat(self) -> ChatFormat: ...

    @abstractmethod
    def _new_engine(self) -> Engine: ...

    @property
    def chat(self) -> ChatFormat:
        with self._lock:
            if self._chat is None:
                self._chat = self._new_chat()
            return self._chat

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self._engine = shared(self._new_engine, key=self._weights_key, keep=False)
            self._chat = self._engine.chat
        return self._engine

    def count_parameters(self) -> float:
        return self.engine.parameters

    def ids(self, prompt: Prompt) -> Ids:
        """The prompt's tokens. Raises Unsupported for a prompt that this model cannot take whole."""
        settings = prompt.settings
        if kinds := {str(part["type"]) for part in prompt.media}:
            raise Unsupported(f"{self.name} reads text only, not {', '.join(sorted(kinds))}; add a model that can")
        # A generous max_tokens should not shut a model out; an answer that meets the limit is reported as cut off.
        return self.chat.fit(prompt.messages, min(settings.max_tokens or 1, self.chat.context // 8), settings)

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        try:
            self.ids(prompt)
            grammar_for(prompt.settings, {})
        except Unsupported as error:
            return error
        except KenrouteError:
            pass  # a model that cannot be fetched is a failure, which `answer` reports
        return None

    async def answer(self, prompt: Prompt) -> Generation:
        engine = await self._loaded()
        ids = self.ids(prompt)  # `refusal` has tokenized it, off the loop
        await prompt.reserve(Usage(len(ids), prompt.settings.max_tokens or self.chat.context - len(ids)))
        return await engine.answer(ids, prompt)

    async def _loaded(self) -> Engine:
        # The loading thread sets `_engine` before the waiting rows wake, and later rows must not pass them.
        if self._load is None or self._load.done():
            if self._engine:
                return self._engine
            self._load = asyncio.create_task(in_thread(lambda: self.engine))
        return await asyncio.shield(self._load)

    def load(self) -> None:
        _ = self.engine

    def close(self) -> None:
        self._engine = self._load = None
