"""Token counts for a model whose tokenizer we do not have."""

import json
from dataclasses import dataclass

from kenroute.models.backend import Prompt
from kenroute.records import Usage

UNLIMITED_TOKENS = 4096  # the least that is reserved for an answer with no token limit
_FADING = 0.999  # at each reply
_TEMPLATE_TOKENS = 64  # a server's own opening, such as a default system prompt
_TURN_TOKENS = 8
_TOOL_PREAMBLE_TOKENS = 512
_MEDIA_TOKENS = 4096  # an allowance for each image or file; providers differ widely


def estimate_tokens(text: str) -> int:
    """Four bytes a token, which is about right for English."""
    return -(-_size(text) // 4)


def estimate_input(prompt: Prompt) -> int:
    return estimate_tokens(_text(prompt)) + 4 * len(prompt.messages)


@dataclass
class Habits:
    """What one model's past replies say about its next."""

    starts_inside_thinking: bool = False  # its chat template opens the block, so a reply only closes it
    hidden_tokens: float = 0.0  # the thinking that it bills and does not show, as a running mean
    cached_share: float = 0.0  # of its input, as a running mean
    _longest: float = 0.0  # of its outputs with no limit, fading
    _overrun: float = 0.0  # past a limit, fading: xAI's leaves out the thinking, and some servers ignore it
    _input_ratio: float = 1.0  # counted over estimated
    _replies: int = 0

    def note(self, prompt: Prompt, usage: Usage, seen_tokens: int) -> None:
        self._replies += 1
        weight, limit = max(1 / self._replies, 0.05), prompt.settings.max_tokens
        hidden = min(usage.reasoning_tokens, max(usage.output_tokens - seen_tokens, 0))
        self.hidden_tokens += weight * (hidden - self.hidden_tokens)
        self.cached_share += weight * (usage.cached_tokens / usage.input_tokens - self.cached_share)
        if not any(message.media for message in prompt.messages):
            ratio = min(max(usage.input_tokens / estimate_input(prompt), 0.5), 2)
            self._input_ratio += weight * (ratio - self._input_ratio)
        self._longest = max(self._longest * _FADING, 0 if limit else usage.output_tokens)
        self._overrun = max(self._overrun * _FADING, usage.output_tokens - limit if limit else 0)

    def input_tokens(self, prompt: Prompt) -> int:
        media = sum(len(message.media) for message in prompt.messages)
        return round(estimate_input(prompt) * self._input_ratio) + media * _MEDIA_TOKENS // 4

    def worst_case(self, prompt: Prompt) -> Usage:
        """The most that one attempt can use: no token is shorter than a byte. With no limit, a generous guess."""
        tokens = _size(_text(prompt)) + _TEMPLATE_TOKENS
        if prompt.settings.tools:
            tokens += _TOOL_PREAMBLE_TOKENS
        tokens += sum(_TURN_TOKENS + _MEDIA_TOKENS * len(message.media) for message in prompt.messages)
        if limit := prompt.settings.max_tokens:
            return Usage(tokens, limit + round(2 * self._overrun))
        return Usage(tokens, max(UNLIMITED_TOKENS, round(2 * self._longest)))


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _text(prompt: Prompt) -> str:
    pieces = [message.text for message in prompt.messages]
    pieces += [call.id + call.name + call.arguments for message in prompt.messages for call in message.tool_calls]
    pieces += [str(message.extra.get("reasoning_content", "")) for message in prompt.messages]
    schemas = [*prompt.settings.tools, prompt.settings.response_format]
    return "".join(pieces + [json.dumps(schema, default=str) for schema in schemas if schema])
