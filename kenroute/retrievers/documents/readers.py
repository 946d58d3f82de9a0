"""Finding documents and reading each as sections: the text under one heading, one PDF page or one JSONL row."""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.manifest import is_index
from kenroute.textfiles import read_bytes, read_text, whole

MAX_FILE_BYTES = 100_000_000
MAX_JSONL_BYTES = 1_000_000_000
MAX_TITLE = 300  # characters; every passage repeats its title
Skip = Callable[[str, str], None]  # told (what, why) of each thing left out
Block = tuple[int, str]  # a heading's level and text, or 0 and body text
_TEXT_KEYS = ("text", "content", "contents", "page_content", "body")
_FRONT_MATTER = re.compile(r"---[ \t]*\n(?=[\w-]+:)(.{0,5000}?)\n(?:---|\.\.\.)[ \t]*\n", re.DOTALL)
_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "title"}
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = re.compile(
    r"p|div|[uod]l|li|d[td]|table|tr|pre|hr|blockquote|section|article|aside|header|footer|main|.*caption"
)


def find_files(paths: Sequence[Path], out: Path, skip: Skip) -> list[tuple[str, Path]]:
    """Each document with its name for citations, which is its path from the folder that holds `paths`."""
    if not paths:
        raise InputError("no documents were given; name a file or a folder")
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist; check the path")
    roots = sorted({Path(os.path.abspath(path)) for path in paths})
    base = os.path.commonpath([root.parent for root in roots])
    found, seen, waiting = [], {out.resolve()}, roots[::-1]
    while waiting:
        path = waiting.pop()
        source = whole(path.relative_to(base).as_posix())
        try:
            if path.name.startswith(".") and path not in roots:
                skip(source, "it is hidden")
            elif (real := Path(os.path.realpath(path))) in seen:
                continue
            elif path.is_dir() and is_index(path):
                skip(source, "it is an index")
            elif path.is_dir():
                seen.add(real)
                waiting += sorted(path.iterdir(), reverse=True)
            elif not path.is_file():
                skip(source, "it is a broken link or not a regular file")
            elif path.suffix.lower() not in _READERS:
                skip(source, "it is not Markdown, text, HTML, PDF or JSONL by its extension")
            else:
                seen.add(real)
                found.append((source, path))
        except OSError as error:
            skip(source, error.strerror or str(error))
    return found


def read_sections(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    """The file's sections. Whatever cannot be read goes to `skip`."""
    empty = True
    try:
        for section in _READERS[path.suffix.lower()](path, source, skip):
            if text := whole(section.text).strip():
                empty = False
                title = " ".join(whole(section.title).split())
                title = title if len(title) <= MAX_TITLE else "…" + title[1 - MAX_TITLE :]
                yield Passage(text, source, whole(section.id), title, section.page)
    except InputError as error:
        skip(source, str(error).replace(str(path), "it"))
    else:
        if empty:
            skip(source, "it has no text")


def _under_headings(blocks: Iterable[Block], title: str = "") -> Iterator[Passage]:
    trail: list[Block] = [(0, title)]
    body: list[str] = []
    for level, text in (*blocks, (-1, "")):
        if level > 0 and len(text) > MAX_TITLE:  # a paragraph dressed as a heading
            level, text = 0, f"\n\n{text}\n\n"
        if level == 0:
            body.append(text)
            continue
        names = " > ".join(dict.fromkeys(name for _, name in trail if name))
        if "".join(body).strip():
            yield Passage("".join(body), title=names)
        elif level <= trail[-1][0] and len(trail) > 1:  # nothing stands under this heading, so it is the text
            yield Passage(trail[-1][1], title=names)
        trail = [entry for entry in trail if entry[0] < level] + [(level, text)]
        body = []


def _text(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    yield Passage(read_text(path, MAX_FILE_BYTES))


def _markdown(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    from markdown_it import MarkdownIt

    text, title = read_text(path, MAX_FILE_BYTES), ""
    if front := _FRONT_MATTER.match(text):
        named = re.search(r"^title:(.*)", front[1], re.MULTILINE)
        text, title = text[front.end() :], named[1].strip(" \t\"'") if named else ""
    lines, tokens = text.split("\n"), MarkdownIt().disable("inline").parse(text)
    blocks, at = [], 0
    for token, following in zip(tokens, tokens[1:], strict=False):
        if token.type == "heading_open" and token.map:
            blocks += [(0, "\n".join(lines[at : token.map[0]])), (_HEADINGS[token.tag], following.content)]
            at = token.map[1]
    return _under_headings([*blocks, (0, "\n".join(lines[at:]))], title)


def _html(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    from bs4 import BeautifulSoup, NavigableString, ParserRejectedMarkup, Tag

    try:
        # The leading tag stops Beautiful Soup from warning that the page looks like XML or a file name.
        page = BeautifulSoup("<p></p>" + read_text(path, MAX_FILE_BYTES, html=True), "html.parser")
    except ParserRejectedMarkup:
        raise InputError("it is not valid HTML") from None
    blocks: list[Block] = []
    waiting: list[object] = [page]  # a stack, since unclosed tags nest too deeply for recursion
    while waiting:
        node = waiting.pop()
        if type(node) is str:
            blocks.append((0, node))
        elif type(node) is NavigableString:  # its subclasses are comments and declarations
            blocks.append((0, re.sub(r"\s+", " ", node)))
        elif not isinstance(node, Tag) or node.name in _UNSEEN or node.has_attr("hidden"):
            continue
        elif node.name in _HEADINGS:
            blocks.append((_HEADINGS[node.name], " ".join(node.get_text().split())))
        elif node.name == "pre":
            blocks.append((0, f"\n\n{node.get_text()}\n\n"))
        elif node.name == "br":
            blocks.append((0, "\n"))
        else:
            edge = "\n\n" if _BLOCKS.fullmatch(node.name) else ""
            cell = node.name in ("td", "th") and node.find_previous_sibling(("td", "th"))
            waiting += [edge, *reversed(node.contents), " | " if cell else edge]
    for section in _under_headings(blocks, page.title.get_text().strip() if page.title else ""):
        paragraphs = (paragraph.strip() for paragraph in section.text.split("\n\n"))
        yield Passage("\n\n".join(filter(None, paragraphs)), title=section.title)


def _pdf(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    if not (log := logging.getLogger("pypdf")).handlers:  # its complaints would reach the terminal with no file name
        log.addHandler(logging.NullHandler())
    data = read_bytes(path, MAX_FILE_BYTES)
    try:
        reader = PdfReader(io.BytesIO(data))
        title = str(reader.metadata.title or "") if reader.metadata else ""
        pages = [page.extract_text().replace("\0", "") for page in reader.pages]
    except FileNotDecryptedError:
        raise InputError("it needs a password; save a copy without one") from None
    except Exception as error:  # a malformed PDF can raise nearly anything
        raise InputError(f"it cannot be read as a PDF: {error}") from None
    blank = [number for number, text in enumerate(pages, 1) if not text.strip()]
    if len(blank) == len(pages):
        raise InputError("it has no text; run OCR on a scanned PDF first")
    if blank:
        skip(_places(source, "page", blank), "no text; run OCR on scanned pages")
    for number, text in enumerate(pages, 1):
        yield Passage(text, title="" if title.lower() == "untitled" else title, page=number)


def _jsonl(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    bad: dict[str, list[int]] = {}
    for number, line in enumerate(read_text(path, MAX_JSONL_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            raw = json.loads(line.lstrip("\ufeff"), parse_int=str, parse_float=str, strict=False)
        except (ValueError, RecursionError):
            bad.setdefault("not valid JSON; put one object on each line", []).append(number)
            continue
        row = {key.strip().lower(): value for key, value in raw.items()} if isinstance(raw, dict) else {}
        text = next((row[key] for key in _TEXT_KEYS if isinstance(row.get(key), str) and row[key].strip()), None)
        if text is None:
            bad.setdefault("no string under 'text'", []).append(number)
        else:
            name = row.get("id") or row.get("_id") or f"line {number}"
            yield Passage(text, id=str(name), title=str(row.get("title") or ""))
    for why, numbers in bad.items():
        skip(_places(source, "line", numbers), why)


def _places(source: str, unit: str, numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"{source}, {unit} {numbers[0]}"
    more = f" and {len(numbers) - 10:,} more" if len(numbers) > 10 else ""
    return f"{source}, {unit}s {', '.join(map(str, numbers[:10]))}{more}"


_READERS: dict[str, Callable[[Path, str, Skip], Iterator[Passage]]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), _markdown),
    **dict.fromkeys((".txt", ".text", ".rst", ""), _text),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html),
    **dict.fromkeys((".jsonl", ".ndjson"), _jsonl),
    ".pdf": _pdf,
}
