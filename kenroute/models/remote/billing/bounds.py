"""The most input tokens that a provider can bill for a request. No token is shorter than a byte."""

import base64
import json
import re
import threading
import unicodedata
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from kenroute.models.backend import Prompt
from kenroute.models.remote.tokens import BYTES_PER_TOKEN, TEMPLATE_TOKENS, size_of
from kenroute.records import Json, ToolCall

PDFIUM_LOCK = threading.Lock()  # PDFium is not safe for threads
_UNESCAPED = bytes(range(32, 256)).translate(None, b'"\\')
_TOOL_PREAMBLE_TOKENS = 1024
_IMAGE_TOKENS = 16_384  # providers scale a larger image down
_PAGE_TOKENS = 5000  # a PDF's page is read as a picture too
_MINI_IMAGE_TOKENS = 50_000  # gpt-4o-mini counts both 33 times over, so that they cost what gpt-4o's do
_MOST_SEARCHES = 30
# Tools that the provider runs itself, and fields that name something which it has stored.
_HOSTED_TOOL = re.compile(r"web_|(file|x|google|collections)_search|code_|mcp|image_generation|url_context")
_UNSEEN_FIELDS = {"web_search_options", "search_parameters", "plugins", "previous_response_id", "conversation"}
_UNSEEN_FIELDS |= {"prompt", "cached_content", "container", "mcp_servers"}
_NOT_AN_IMAGE = re.compile(r"^data:(?!image/)|^[^?#]{1,2000}\.(pdf|mp4|mov|webm|mp3|wav)($|[?#])", re.I)


class Input(NamedTuple):
    tokens: int
    audio_tokens: int  # of those
    searches: int


def most_input(prompt: Prompt, fields: Json, name: str, context: int) -> Input:
    """`fields` holds all that is sent beside the messages. What cannot be looked into may fill the whole context."""
    turns: list[object] = []
    for message in prompt.messages:
        turns.append([message.role, message.name, message.tool_call_id, message.extra])
        turns += map(ToolCall.to_openai, message.tool_calls)
        if message.parts:
            turns += [part for part in message.parts if part["type"] in ("refusal", "thinking", "redacted_thinking")]
    text = "".join(message.text for message in prompt.messages)
    # A template may write a text as JSON. Only what that would escape is encoded, which is quicker.
    escaped = text.encode(errors="replace").translate(None, _UNESCAPED).decode()
    text += json.dumps([turns, fields, escaped], ensure_ascii=False, default=str)
    # Some tokenizers first spell a ligature out, which can make it ten times as long.
    # In slices, since a run of accents takes quadratic time.
    slices = () if text.isascii() else (text[at : at + 128] for at in range(0, len(text), 128))
    tokens = max(size_of(text), sum(size_of(unicodedata.normalize("NFKC", one)) for one in slices)) + TEMPLATE_TOKENS

    tokens += prompt.native.gaps.size if prompt.native else 0
    tools = [tool for tool in fields.get("tools") or () if isinstance(tool, Mapping)]
    if tools or "response_format" in fields:
        tokens += _TOOL_PREAMBLE_TOKENS
    has_hosted_tool = any(_HOSTED_TOOL.match(str(tool.get("type"))) for tool in tools)
    has_stored_audio = any("audio" in message.extra for message in prompt.messages)
    if has_hosted_tool or has_stored_audio or fields.keys() & _UNSEEN_FIELDS:
        return Input(max(tokens, context), 0, _MOST_SEARCHES)

    attached = audio = 0
    for part in prompt.media:
        if attached < context:
            count = _part_tokens(part, "4o-mini" in name, context)
            attached += count + max(size_of(str(part)) - len(_source(part)), 0)  # its name and its title too
            audio += count if "audio" in str(part["type"]) else 0
    return Input(tokens + min(attached, context), min(audio, context), 0)


def _part_tokens(part: Json, is_mini: bool, context: int) -> int:
    kind, source = str(part["type"]), _source(part)
    if "image" in kind and not _NOT_AN_IMAGE.search(source[:2100]):
        return _MINI_IMAGE_TOKENS if is_mini else _IMAGE_TOKENS
    try:
        data = base64.b64decode(source.rpartition("base64,")[2].replace("\n", ""), validate=True)
    except ValueError:  # a URL
        return context
    if not data or data.startswith(b"PK"):  # an id, or an archive such as a Word file
        return context
    by_size = len(data) // BYTES_PER_TOKEN + 1
    if "audio" in kind:
        return by_size
    if b"%PDF" in data[:1024] and (by_page := _pdf_tokens(data, is_mini, context)):
        return max(by_page, by_size)
    return len(data)


def _source(part: Json) -> str:
    """A part's own data or its URL, in OpenAI's, Anthropic's or LangChain's form. Empty if it has only an id."""
    inner = part.get(str(part["type"])) or part.get("source") or part
    if not isinstance(inner, Mapping):
        return str(inner)
    return next((str(inner[key]) for key in ("file_data", "data", "base64", "url", "file_url") if inner.get(key)), "")


def _pdf_tokens(data: bytes, is_mini: bool, context: int) -> int:
    """A small file can hold many pages and much text. 0 if it cannot be opened."""
    import pypdfium2 as pdfium

    try:
        with PDFIUM_LOCK, closing(pdfium.PdfDocument(data)) as document:
            tokens = len(document) * (_MINI_IMAGE_TOKENS if is_mini else _PAGE_TOKENS)
            for number in range(len(document)):
                if tokens >= context:
                    break
                with closing(document[number]) as page, closing(page.get_textpage()) as text:
                    tokens += size_of(text.get_text_range())
            return tokens
    except pdfium.PdfiumError:
        return 0
