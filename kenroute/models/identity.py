"""What a stored run or profile remembers of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    name: str
    revision: str = ""
    precision: str = ""
    template: str = ""  # a hash of the chat template and its options
