"""The base of every settings block in a policy."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def changed(self, **keys: Any) -> Self:
        """A copy with these keys replaced, unchecked."""
        return self.model_copy(update=keys)


class Unquoted(str):
    """A YAML scalar written without quotes. The field decides its type, so `No` can stay a word."""


def beside_policy(path: Path | str, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / Path(path).expanduser()


def _hub_name_or_folder(name: str, info: ValidationInfo) -> str:
    folder = beside_policy(name, info)
    return str(folder.resolve()) if folder.is_dir() or name.startswith((".", "~")) else name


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


PolicyPath = Annotated[Path, AfterValidator(lambda path, info: beside_policy(path, info).resolve())]
ModelName = Annotated[str, Field(min_length=1), AfterValidator(_hub_name_or_folder)]
FreeForm = Annotated[dict[str, Any], BeforeValidator(_typed)]  # passed on to another program as JSON
