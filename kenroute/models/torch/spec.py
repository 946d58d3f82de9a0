"""How a policy describes a Hugging Face model. Needs no torch."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from kenroute.capabilities import Capability
from kenroute.models.loading.hub import fetch
from kenroute.models.specs import ModelSpec
from kenroute.options import FreeForm, ModelName


class LocalSpec(ModelSpec):
    """A Hugging Face model on our torch engine."""

    key = "hf"
    in_process = True

    hf: ModelName
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    quantize: Literal["auto", "int8", "int4"] | None = None  # auto: int8 on a CPU, and none on a GPU
    engine: Literal["tuned", "plain"] = "tuned"
    template_options: FreeForm = {}

    @property
    def gives(self) -> frozenset[Capability]:
        return frozenset(Capability) - {Capability.IMAGES}

    @property
    def model_name(self) -> str:
        return self.hf

    def fetch(self) -> Path:
        return fetch(self.hf, self.revision)
