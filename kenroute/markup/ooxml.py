"""The zip of XML parts that a Word, PowerPoint or Excel file is, read within limits."""

import io
import posixpath
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from urllib.parse import unquote
from xml.etree.ElementTree import Element, iterparse

from kenroute.errors import InputError
from kenroute.markup.allowance import Allowance
from kenroute.telling import counted

MAX_UNPACKED_BYTES = 300_000_000  # of XML, which takes about ten times that in memory
# The bytes that a file may make us read or repeat: so many for each of its own, and a floor for small files.
MAX_GROWTH, MIN_ALLOWANCE = 200, 16_000_000
TAG_COST = 40  # a tag takes as long as this many bytes of text
Properties = dict[str, str]
ON = ("1", "true", "on")
_LOCKED = b"\xd0\xcf\x11\xe0"  # the container of encrypted Office files, and of those from before 2007


@contextmanager
def opened(data: bytes, kind: str, root: str) -> Iterator["Package"]:
    """Whatever goes wrong while the file is read becomes an InputError."""
    if data.startswith(_LOCKED):
        raise InputError("it needs a password, or is in the old format; save it in today's format without one")
    try:
        package = Package(data)
        if package.root.tag != root:
            raise ValueError(f"it holds no {root}")
        yield package
    except InputError:
        raise
    except Exception as error:  # a malformed file can raise nearly anything
        raise InputError(f"it cannot be read as {kind}: {error}") from None


class Package:
    """Names lose their namespaces, so Strict Open XML reads like the usual kind, and the three programs alike."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._entries = {unquote(entry.filename).lower(): entry for entry in self._archive.infolist()}
        if sum(entry.file_size for entry in self._archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES / 1e6:.0f} MB; split it")
        why = f"it unfolds to more than the limit of {MAX_GROWTH} times its size; save it as CSV or PDF"
        self.spend = Allowance(max(MIN_ALLOWANCE, MAX_GROWTH * len(data)), why).spend
        self.unread: Counter[str] = Counter()  # such as 2 of "picture"
        self.main = self.linked("", "officeDocument")
        self.root = self.part(self.main)

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        """Damage to this part is noted, and the rest of the file is kept."""
        try:
            yield
        except InputError:
            raise
        except Exception:
            self.unread[f"damaged part ({name})"] = 1

    def notices(self) -> list[str]:
        """What could not be read since the last call."""
        unread, self.unread = self.unread, Counter()
        return [f"{counted(number, thing)} could not be read" for thing, number in unread.items()]

    def elements(self, name: str, event: str = "end") -> Iterator[Element]:
        """A part's elements, up to any damage. A link to another part, such as `r:id`, holds that part's name."""
        if not name:
            return
        targets = {link.get("Id"): target for link, target in self._links(name)}
        with self.surviving(name):
            for _, element in iterparse(self._unpacked(name), [event]):  # type: ignore[list-item]
                element.tag = _local(element.tag)
                for key, value in element.items():
                    if "/relationships}" in key:
                        element.set(f"r:{_local(key)}", targets.get(value, "?"))
                    elif "}" in key:
                        element.set(_local(key), value)
                yield element

    def part(self, name: str) -> Element:
        elements = list(self.elements(name, "start"))
        return elements[0] if elements else Element("missing")

    def related(self, kind: str) -> Element:
        """The main part's styles, notes or the like."""
        return self.part(self.linked(self.main, kind))

    def linked(self, name: str, kind: str) -> str:
        """The name of the part of this kind that a part links to, or "" if there is none."""
        return next((target for link, target in self._links(name) if link.get("Type", "").endswith(f"/{kind}")), "")

    def _links(self, name: str) -> Iterator[tuple[Element, str]]:
        folder, file = posixpath.split(name)
        listing = posixpath.join(folder, "_rels", f"{file}.rels")
        if listing in self._entries:
            for link in self.part(listing):
                target = posixpath.normpath(posixpath.join(folder, link.get("Target", "")))
                yield link, unquote(target).lstrip("/").lower()

    def _unpacked(self, name: str) -> io.BytesIO:
        entry = self._entries[name]
        if entry.compress_type > zipfile.ZIP_DEFLATED:  # Office writes no others, and they unpack with no bound
            raise ValueError
        self.spend(entry.file_size // 6 + 20 * TAG_COST)  # text is cheap until it is used
        data = self._archive.open(entry).read(entry.file_size)
        if b"<!DOCTYPE" in data.replace(b"\0", b""):  # nor this, whose entities unfold unseen
            raise ValueError
        self.spend(TAG_COST * (data.count(b"<") + data.count(b"=") // 3))
        return io.BytesIO(data)


@lru_cache(maxsize=4096)
def _local(name: str) -> str:
    return name.rpartition("}")[2]


def value(node: Element, path: str, key: str = "val", default: str = "") -> str:
    """An attribute of the element at `path`."""
    found = node.find(path)
    return default if found is None else found.get(key, default)


def properties(node: Element | None) -> Properties:
    """An element's attributes and its children's values. A child with no value is a switch that is on."""
    if node is None:
        return {}
    found = dict(node.attrib)
    for child in node:
        found[child.tag] = child.get("val", child.get("ascii") or child.get("typeface") or "1")
    return found
