"""Finding a model's files: a folder, the local cache, or else a download."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kenroute.errors import ModelError

_SMALL_FILES = ["*config*.json", "*token*.json", "chat_template.*", "modules.json", "model.safetensors.index.json"]
_VOCABULARIES = ["vocab.*", "merges.txt", "*.model", "*.tiktoken"]  # tokenizer.json holds the same
_WEIGHTS = ["model*.safetensors"]
_loading = threading.Lock()  # transformers changes torch's global defaults while it loads
_DOWNLOADING = "downloading %s, which is needed only once"
_log = logging.getLogger(__name__)


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    """The hub's client, which is slow to import, with its failures as ours."""
    import huggingface_hub.utils

    try:
        yield huggingface_hub
    except Exception as error:  # the hub raises its own, httpx2's and the system's errors
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = str(error).strip().partition("\n")[0] or repr(error)
        raise ModelError(
            f"cannot fetch model '{name}': {cause}. "
            "Check its name and revision, the network and, for a gated model, HF_TOKEN",
            retryable=status not in (401, 403, 404) and not isinstance(error, ValueError),
        ) from error


def fetch_file(repository: str, file: str, revision: str | None) -> Path:
    """A cached copy is used without touching the network."""
    with _hub(f"{repository}/{file}") as hub:
        cached = hub.try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        _log.info(_DOWNLOADING, file)
        return Path(hub.hf_hub_download(repository, file, revision=revision))


def fetch(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder that holds the model. A whole cached copy is used without touching the network."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute():
        raise ModelError(f"the model folder {name} does not exist; correct the path")
    with _hub(name) as hub:
        cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and _whole(Path(cached).parent, weights):
            return Path(cached).parent
        _log.info(_DOWNLOADING, name)
        # File by file, as transformers does: `snapshot_download` needs a listing that some mirrors do not serve.
        listed = [file.rfilename for file in hub.model_info(name, revision=revision).siblings or ()]
        patterns = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
        if "tokenizer.json" not in listed:
            patterns = patterns + _VOCABULARIES
        wanted = hub.utils.filter_repo_objects(
            listed, allow_patterns=patterns, ignore_patterns=["onnx/*", "config.json"]
        )
        for file in (*wanted, "config.json"):  # last, since it tells that the others are there
            folder = Path(hub.hf_hub_download(name, file, revision=revision)).parent
    if not _whole(folder, weights):
        raise ModelError(
            f"model '{name}' has no whole set of safetensors weights and tokenizer files in {folder}. "
            "If its download was cut, go online and run again"
        )
    return folder


def commit_of(folder: Path) -> str | None:
    """The revision of a fetched model, or None for a folder of the user's own."""
    return folder.name if folder.parent.name == "snapshots" else None


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return [folder / "model.safetensors"]


def _whole(folder: Path, weights: bool) -> bool:
    vocabulary = any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.txt", "*.model"))
    needed = [folder / "config.json", folder / "tokenizer_config.json", *(weight_files(folder) if weights else ())]
    return vocabulary and all(path.exists() for path in needed)


def load_pretrained(kind: Any, name: str, folder: Path, *, unused: str | None = None, **options: Any) -> Any:
    """A transformers model, ready for inference. `unused` is the prefix of weights that may be absent."""
    from transformers.utils.logging import set_tqdm_hook

    def on_terminal_only(bar: Any, args: Any, kwargs: Any) -> Any:
        return bar(*args, **{**kwargs, "disable": None, "leave": False, "delay": 1})

    with _loading:
        _log.info("loading %s", name)
        hook = set_tqdm_hook(on_terminal_only)
        try:
            model, report = kind.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
            )
        except Exception as error:  # transformers and safetensors raise many kinds
            raise ModelError(f"cannot load '{name}': {error}. Fetch it again or choose another model") from error
        finally:
            set_tqdm_hook(hook)
    if missing := sorted(key for key in report["missing_keys"] if not (unused and key.startswith(unused))):
        raise ModelError(
            f"the checkpoint of '{name}' lacks {len(missing)} weights, such as {missing[0]}, which would be random; "
            "fetch it again or use another"
        )
    return model.eval().requires_grad_(False)
