"""A Hugging Face model as a tier. Its tokenizer and its weights are each loaded on first use, once."""

import threading
from collections.abc import Sequence
from pathlib import Path

from kenroute.errors import KenrouteError, Unsupported
from kenroute.models.backend import Generation, Prompt
from kenroute.models.engine.chat_format import ChatFormat, Ids
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.scheduler import Job
from kenroute.models.identity import Identity
from kenroute.models.runtime.cache import shared
from kenroute.models.runtime.hub import commit_of, fetch
from kenroute.models.runtime.weights import dtype_of
from kenroute.models.specs import LocalSpec


class LocalBackend:
    def __init__(self, spec: LocalSpec, *, pack_weights: bool = True) -> None:
        self.spec, self.name = spec, spec.hf
        self._pack_weights = pack_weights
        self._chat: ChatFormat | None = None
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    @property
    def chat(self) -> ChatFormat:
        with self._lock:
            if self._chat is None:
                self._chat = ChatFormat(self.name, self._folder(weights=False), self.spec.template_options)
            return self._chat

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            key = self.spec.model_dump_json(exclude={"price", "parameters"})
            self._engine = shared(self._new_engine, key=key, keep=False)
        return self._engine

    def _new_engine(self) -> Engine:
        return Engine(self.spec, self._folder(weights=True), self.chat, pack_weights=self._pack_weights)

    def _folder(self, *, weights: bool) -> Path:
        return fetch(self.name, self.spec.revision, weights=weights)

    def identity(self) -> Identity:
        revision = commit_of(self._folder(weights=False)) or ""
        return Identity(self.name, revision, self.spec.quantize or dtype_of(self.spec), self.chat.template_hash)

    def ids(self, prompt: Prompt) -> Ids:
        """The prompt's tokens. Raises Unsupported for a prompt that this tier cannot take whole."""
        settings = prompt.settings
        if kinds := {str(part["type"]) for message in prompt.messages for part in message.media}:
            raise Unsupported(f"{self.name} reads text only, not {', '.join(sorted(kinds))}; add a tier that can")
        if settings.tools and settings.tool_choice != "none":
            raise Unsupported(f"{self.name} is local and cannot call tools; add a remote or LangChain tier that can")
        if settings.response_format:
            raise Unsupported(f"{self.name} is local and cannot follow response_format; add a remote tier that can")
        # A generous max_tokens should not shut a model out; an answer that meets the limit is reported as cut off.
        return self.chat.fit(prompt.messages, min(settings.max_tokens or 1, self.chat.context // 8))

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        try:
            self.ids(prompt)
        except Unsupported as error:
            return error
        except KenrouteError:
            return None  # a model that cannot be fetched is a failure, which `generate` reports
        return None

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation | KenrouteError]:
        try:
            engine = self.engine
        except KenrouteError as error:
            return [error] * len(prompts)
        jobs: list[Job[Generation] | KenrouteError] = []
        for prompt in prompts:
            try:
                ids, steps = self.ids(prompt), min(prompt.settings.max_tokens or 1, self.chat.context)
                decoding = engine.decode(ids, engine.prefix(prompt.fixed), prompt)
                jobs.append(engine.job(decoding, prompt.call, len(ids) + steps, steps * prompt.capture.states))
            except KenrouteError as error:
                jobs.append(error)
        return engine.run(jobs)

    def load(self) -> None:
        _ = self.engine

    def close(self) -> None:
        self._engine = None
