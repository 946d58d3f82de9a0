"""The built-in requests that a model calibrates itself on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kenroute.records import Json
from kenroute.storage import digest

FACT = {"factual": True, "claims": True, "time_sensitive": False}
_LABELS = {
    "facts": FACT,
    "unknowable": {"factual": True, "claims": True},
    "changing": FACT | {"time_sensitive": True},
    "written": FACT,
    "pasted": FACT,
    "claims": {"factual": False, "claims": True},
    "others": {"factual": False, "claims": False},
}


@dataclass(frozen=True)
class Request:
    messages: list[Json]
    labels: Mapping[str, bool] = field(default_factory=dict)  # by the signal that is to learn from it
    answers: list[str] | None = None  # those that count as right. With None, the model only reads the request

    @property
    def key(self) -> str:
        return digest([self.messages, self.answers is None])


def built_in() -> list[Request]:
    """Those that are only read come first. Every start of the others is a fair sample of them."""
    listed = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    requests = []
    for kind, labels in _LABELS.items():
        for number, entry in enumerate(listed[kind], 1):
            answers: list[str] | None = [] if kind == "unknowable" else None
            if kind == "facts":
                entry, *answers = entry
            personas = listed["personas"]
            persona = None if number % 5 else personas[number // 5 % len(personas)]
            requests.append(Request(as_messages(entry, persona), labels, answers))
    return sorted(requests, key=lambda request: (request.answers is not None, request.key))


def as_messages(entry: Any, system: str | None = None) -> list[Json]:
    """From a text, a conversation that ends with one, or a mapping of `system` and `ask`."""
    if isinstance(entry, dict):
        return as_messages(entry["ask"], entry["system"])
    turns = [entry] if isinstance(entry, str) else entry
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
