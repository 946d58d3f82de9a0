"""Token counts for a model whose tokenizer we do not have."""

import json

from kenroute.models.backend import Prompt
from kenroute.records import Usage

_TEMPLATE_TOKENS = 64  # a server's own opening, such as a default system prompt
_TURN_TOKENS = 8
_TOOL_PREAMBLE_TOKENS = 512
_MEDIA_TOKENS = 4096  # an allowance for each image or file; providers differ widely


def estimate_tokens(text: str) -> int:
    """Four bytes a token, which is about right for English."""
    return -(-_size(text) // 4)


def estimate_input(prompt: Prompt) -> int:
    return estimate_tokens(_text(prompt)) + 4 * len(prompt.messages)


def worst_case(prompt: Prompt) -> Usage:
    """The most that one attempt can use: no token is shorter than a byte."""
    tokens = _size(_text(prompt)) + _TEMPLATE_TOKENS
    if prompt.settings.tools:
        tokens += _TOOL_PREAMBLE_TOKENS
    tokens += sum(_TURN_TOKENS + _MEDIA_TOKENS * len(message.media) for message in prompt.messages)
    return Usage(tokens, prompt.settings.max_tokens or 0)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _text(prompt: Prompt) -> str:
    pieces = [message.text for message in prompt.messages]
    pieces += [call.id + call.name + call.arguments for message in prompt.messages for call in message.tool_calls]
    schemas = [*prompt.settings.tools, prompt.settings.response_format]
    return "".join(pieces + [json.dumps(schema, default=str) for schema in schemas if schema])
