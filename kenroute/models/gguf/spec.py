"""How a policy describes a GGUF model. Needs no llama.cpp."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, model_validator

from kenroute.capabilities import Capability
from kenroute.models.loading.hub import fetch_file
from kenroute.models.specs import ModelSpec
from kenroute.options import FreeForm, ModelName, beside_policy

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def shard_names(name: str) -> list[str]:
    """A large model comes as NAME-00001-of-0000N.gguf and so on. Any of those names stands for all."""
    found = _SHARD.search(name)
    if found is None:
        return [name]
    return [f"{name[: found.start()]}-{n:05}-of-{found[1]}.gguf" for n in range(1, int(found[1]) + 1)] or [name]


class GgufSpec(ModelSpec):
    """A GGUF file on llama.cpp: a path, or with `hf` a file of that repository."""

    key = "gguf"
    in_process = True

    gguf: str = Field(min_length=1)
    hf: ModelName | None = None
    revision: str | None = None
    threads: int | None = Field(None, ge=1, le=512)  # None: one for each core
    gpu_layers: int | None = Field(None, ge=0)  # None: all, if llama.cpp finds a GPU
    template_options: FreeForm = {}

    @model_validator(mode="before")
    @classmethod
    def _beside_the_policy(cls, keys: Any, info: ValidationInfo) -> Any:
        if not isinstance(keys, dict) or keys.get("hf") or not isinstance(keys.get("gguf"), str | Path):
            return keys
        # Links stay as they are, since a file in the Hugging Face cache has its name only there.
        path = beside_policy(keys["gguf"], info)
        return keys | {"gguf": str(path.parent.resolve() / path.name)} if keys["gguf"] else keys

    @property
    def gives(self) -> frozenset[Capability]:
        return frozenset(Capability) - {Capability.LAYERS, Capability.IMAGES}

    @property
    def model_name(self) -> str:
        return Path(self.gguf).name

    def fetch(self) -> Path:
        if self.hf is None or Path(self.hf).is_absolute():
            return Path(self.hf or "", self.gguf)
        paths = [fetch_file(self.hf, name, self.revision) for name in shard_names(self.gguf)]
        return paths[0]
