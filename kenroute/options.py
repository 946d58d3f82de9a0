"""The base of every settings block in a policy."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Unquoted(str):
    """A YAML scalar written without quotes. The field decides its type, so `No` can stay a word."""


def _beside_policy(path: Path, info: ValidationInfo) -> Path:
    return ((info.context or {}).get("folder", Path.cwd()) / path.expanduser()).resolve()


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind in (int, float):
        if value[:1] in "+-.0123456789":
            try:
                return kind(value)
            except ValueError:
                continue
    return str(value)


PolicyPath = Annotated[Path, AfterValidator(_beside_policy)]  # relative to the policy's file
FreeForm = Annotated[dict[str, Any], BeforeValidator(_typed)]  # passed on to another program as JSON
