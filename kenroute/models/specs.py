"""How a policy describes a local model, and any model's price."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from kenroute.options import FreeForm, Options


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


class ModelSpec(Options):
    """With these keys alone, a model that the caller supplies as a LangChain chat model."""

    price: Price | None = None
    parameters: Annotated[float, BeforeValidator(_count), Field(gt=0)] | None = None  # 7e10 or 70B


class LocalSpec(ModelSpec):
    hf: ModelName
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    quantize: Literal["int8", "int4"] | None = None
    engine: Literal["tuned", "plain"] = "tuned"
    template_options: FreeForm = {}
