"""How a policy describes a model and its price."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from kenroute.capabilities import Capability
from kenroute.options import FreeForm, Options
from kenroute.records import Usage

if TYPE_CHECKING:
    from kenroute.models.backend import Backend


def _count(value: Any) -> Any:
    scale = {"M": 1e6, "B": 1e9, "T": 1e12}.get(value[-1:].upper()) if isinstance(value, str) else None
    return float(value[:-1]) * scale if scale else value


def _hub_name_or_folder(name: str, info: ValidationInfo) -> str:
    folder = (info.context or {}).get("folder", Path.cwd()) / Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() or name.startswith((".", "~")) else name


ModelName = Annotated[str, Field(min_length=1), AfterValidator(_hub_name_or_folder)]


class Price(Options):
    input_per_million: float = Field(ge=0)
    output_per_million: float = Field(ge=0)
    cached_per_million: float | None = Field(default=None, ge=0)  # both default to the input's rate
    cache_write_per_million: float | None = Field(default=None, ge=0)

    def of(self, usage: Usage) -> float:
        """In dollars."""
        total = usage.input_tokens * self.input_per_million + usage.output_tokens * self.output_per_million
        if self.cached_per_million is not None:
            total += usage.cached_tokens * (self.cached_per_million - self.input_per_million)
        if self.cache_write_per_million is not None:
            total += usage.cache_write_tokens * (self.cache_write_per_million - self.input_per_million)
        return total / 1e6


class ModelSpec(Options):
    """With these keys alone, a model that the caller supplies as a LangChain chat model. Needs no torch."""

    key: ClassVar[str] = ""  # the key that marks this kind in a policy
    billed: ClassVar[bool] = True  # someone charges for each call, so no answer should be lost or go unpriced

    price: Price | None = None
    parameters: Annotated[float, BeforeValidator(_count), Field(gt=0)] | None = None  # 7e10 or 70B

    @property
    def gives(self) -> frozenset[Capability]:
        return frozenset({Capability.TEXT, Capability.LOGPROBS, Capability.TOOLS, Capability.IMAGES})

    @property
    def model_name(self) -> str | None:
        """The model's own name, where the policy says it."""
        return None

    def open(self, *, pack_weights: bool = True) -> "Backend | None":
        """The back end, with no weights loaded. None if the caller must supply it."""
        return None

    def fetch(self) -> Path | None:
        """Download the model, if it has files, and say where they are."""
        return None


class LocalSpec(ModelSpec):
    """A Hugging Face model on our torch engine."""

    key = "hf"
    billed = False

    hf: ModelName
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    quantize: Literal["int8", "int4"] | None = None
    engine: Literal["tuned", "plain"] = "tuned"
    template_options: FreeForm = {}

    @property
    def gives(self) -> frozenset[Capability]:
        return frozenset(Capability) - {Capability.TOOLS, Capability.IMAGES}

    @property
    def model_name(self) -> str:
        return self.hf

    def open(self, *, pack_weights: bool = True) -> "Backend":
        from kenroute.models.local import LocalBackend

        return LocalBackend(self, pack_weights=pack_weights)

    def fetch(self) -> Path:
        from kenroute.models.runtime.hub import fetch

        return fetch(self.hf, self.revision)
