"""Token counts for a model whose tokenizer we do not have."""

import math
import re
from typing import NamedTuple

from kenroute.messages.bodies import as_json
from kenroute.messages.thinking import split_thinking
from kenroute.models.backend import Prompt
from kenroute.records import Json, Usage

BYTES_PER_TOKEN = 4  # about right for English
TEMPLATE_TOKENS = 64  # a server's own opening, such as a default system prompt
MEDIA_TOKENS = 1024  # a usual image
# Pieces that hardly any tokenizer takes two of as one token: a word, three digits, three Chinese characters.
_WORD = re.compile(r"[A-Za-z\u00c0-\u1fff]{1,16}|[0-9]{1,3}|[\u3040-\u9fff\uac00-\ud7af]{1,3}")


class PromptGuess(NamedTuple):
    """Every guess about a prompt starts from this."""

    bytes: int  # of its text, calls and schemas
    tokens: int  # of those, about
    media: int  # parts


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def estimate_tokens(text: str) -> int:
    return math.ceil(size_of(text) / BYTES_PER_TOKEN)


def measure(prompt: Prompt) -> PromptGuess:
    schemas = prompt.settings.tools, prompt.settings.response_format
    pieces = []
    for message in prompt.messages:
        pieces.append(message.text)
        if "reasoning_content" in message.extra:
            pieces.append(str(message.extra["reasoning_content"]))
        for call in message.tool_calls:
            pieces.append(call.id + call.name + call.arguments)
    size = sum(map(size_of, pieces)) + sum(len(as_json(schema)) for schema in schemas if schema)
    return PromptGuess(size, math.ceil(size / BYTES_PER_TOKEN) + 4 * len(prompt.messages), len(prompt.media))


def other_fields(prompt: Prompt) -> Json:
    """The request fields that have no setting of their own."""
    return {**(prompt.settings.extra_body or {}), **(prompt.settings.responses_body or {})}


def context_for(tokens: int) -> int:
    """Contexts are powers of two."""
    return 2 ** (tokens - 1).bit_length()


def fills_a_context(tokens: int) -> bool:
    return tokens >= max(0.97 * context_for(tokens), 1000)


def was_cut(prompt: Prompt, size: PromptGuess, usage: Usage) -> bool:
    """Whether the server read fewer tokens than the prompt can possibly be. Ollama drops the rest without a word.

    Bytes would not do: indented code, or Hindi, can take three times as many for a token as English.
    """
    read = usage.input_tokens + usage.cached_tokens  # some servers count these apart
    if read < 1000 or size.tokens < 1.25 * read:
        return False
    asked = other_fields(prompt)
    if asked.get("truncation") == "auto" or asked.get("transforms") or asked.get("truncate_prompt_tokens"):
        return False  # the caller wants it cut
    # A chat template leaves out earlier thinking.
    texts = (split_thinking(m.text)[1] if m.role == "assistant" else m.text for m in prompt.messages)
    words = sum(len(_WORD.findall(text)) for text in texts)
    return read < words * (0.95 if fills_a_context(read) else 0.7)
