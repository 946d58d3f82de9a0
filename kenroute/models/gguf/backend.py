"""A GGUF file on llama.cpp as a back end."""

from functools import cached_property
from typing import TYPE_CHECKING

from kenroute.models.backend import Identity
from kenroute.models.chat.chat_format import ChatFormat
from kenroute.models.engine.backend import EngineBackend
from kenroute.models.engine.engine import Engine
from kenroute.models.gguf.spec import GgufSpec

if TYPE_CHECKING:
    from kenroute.models.gguf.file import GgufFile


class GgufBackend(EngineBackend):
    """llama.cpp is imported on first use, so that without it this model fails and the policy's others still answer."""

    def __init__(self, spec: GgufSpec) -> None:
        super().__init__(spec.model_name, spec)
        self.spec = spec

    @cached_property
    def file(self) -> "GgufFile":
        from kenroute.models.gguf.loading import vetted

        return vetted(self.spec)

    def identity(self) -> Identity:
        return Identity(self.name, self.file.fingerprint, self.file.quantization, self.chat.template_hash)

    def count_parameters(self) -> float:
        return self.file.parameters

    def _new_chat(self) -> ChatFormat:
        from kenroute.models.gguf.tokenizer import GgufChatFormat

        return GgufChatFormat(self.name, self.file, self.spec.template_options)

    def _new_engine(self) -> Engine:
        from kenroute.models.gguf.loading import load_engine

        return load_engine(self.spec, self.file, self.chat)
