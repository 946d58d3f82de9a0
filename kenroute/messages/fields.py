"""A request's JSON objects, read so that an error names the field at fault."""

from dataclasses import dataclass, field
from typing import Any

from kenroute.errors import InputError
from kenroute.records import Json

_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "a boolean",
    list: "a list",
    dict: "an object",
}


class FieldError(InputError):
    def __init__(self, place: str, trouble: str) -> None:
        super().__init__(f"{place or 'the body'}: {trouble}")
        self.field = place or None


@dataclass
class Gaps:
    """What a request holds that has no form in chat completions."""

    uncarried: list[str] = field(default_factory=list)  # and without which it would mean something else
    size: int = 0  # of all of it, in characters


class Fields:
    """A JSON object and its place in the request, such as `input.0`. A null counts as left out."""

    def __init__(self, given: Any, place: str = "", gaps: Gaps | None = None) -> None:
        if not isinstance(given, dict):
            raise FieldError(place, "it must be a JSON object")
        self.given = given
        self.place = place
        self.gaps = gaps

    def get(self, name: str, *kinds: type) -> Any:
        value = self.given.get(name)
        if value is None or type(value) in kinds:
            return value
        return self.need(name, *kinds)  # which raises

    def need(self, name: str, *kinds: type) -> Any:
        value = self.given.get(name)
        if type(value) not in kinds:
            raise self.error(f"give {' or '.join(map(_KINDS.__getitem__, kinds))}", name)
        return value

    def one_of(self, name: str, *words: str) -> str:
        word = self.given.get(name)
        if word not in words:
            raise self.error(f"choose from: {', '.join(words)}", name)
        return word

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self._place_of(name), self.gaps)

    def each(self, name: str) -> list["Fields"]:
        place = self._place_of(name)
        items = self.get(name, list) or ()
        return [Fields(item, f"{place}.{number}", self.gaps) for number, item in enumerate(items)]

    def only(self, *names: str) -> Json:
        return {name: self.given[name] for name in names if self.given.get(name) is not None}

    def without(self, *names: str) -> Json:
        return {name: value for name, value in self.given.items() if value is not None and name not in names}

    def pass_by(self, what: str, *, is_hint: bool = False) -> None:
        """Only a model of the request's own API will see this. Where there can be none, it is an error."""
        if self.gaps is None:
            raise self.error(f"{what} is not supported")
        self.gaps.size += len(str(self.given))
        if not is_hint:
            self.gaps.uncarried.append(f"{what} at {self.place}" if self.place else what)

    def error(self, trouble: str, name: str = "") -> FieldError:
        return FieldError(self._place_of(name), trouble)

    def _place_of(self, name: str) -> str:
        return f"{self.place}.{name}".strip(".")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, **more: Any) -> Json:
    return {"type": "image_url", "image_url": {"url": url, **more}}


def pdf_part(url: str) -> Json:
    return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
