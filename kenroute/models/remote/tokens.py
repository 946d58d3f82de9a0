"""Token counts for a model whose tokenizer we do not have."""

import json
import re
from dataclasses import dataclass, field

from kenroute.messages.thinking import split_thinking
from kenroute.models.backend import Prompt
from kenroute.records import Usage

BYTES_PER_TOKEN = 4  # about right for English
TEMPLATE_TOKENS = 64  # a server's own opening, such as a default system prompt
_UNLIMITED_TOKENS = 4096  # stands for an answer with no token limit that was never seen
_MEDIA_TOKENS = 1024  # a usual image
_FADING = 0.999  # at each reply
_WARY_REPLIES = 8  # after a reply that began inside its thinking
_SMALLEST_CONTEXT = 2048
# The makers of closed models keep thinking out of the text, and refuse a prompt that does not fit.
_MAKERS = ("openai", "azure", "anthropic", "google", "x-ai")
# Pieces that hardly any tokenizer takes two of as one token: a word, three digits, three Chinese characters.
_WORD = re.compile(r"[A-Za-z\u00c0-\u1fff]{1,16}|[0-9]{1,3}|[\u3040-\u9fff\uac00-\ud7af]{1,3}")


def size_of(text: str) -> int:
    return len(text.encode(errors="replace"))


def estimate_tokens(text: str) -> int:
    return -(-size_of(text) // BYTES_PER_TOKEN)


def estimate_input(prompt: Prompt) -> int:
    return estimate_tokens(_text(prompt)) + 4 * len(prompt.messages)


def has_media(prompt: Prompt) -> bool:
    return any(message.media for message in prompt.messages)


def fills_a_context(tokens: int) -> bool:
    """Contexts are powers of two."""
    return tokens >= max(0.97 * _context_for(tokens), 1000)


def was_cut(prompt: Prompt, usage: Usage) -> bool:
    """Whether the server read fewer tokens than the prompt can possibly be. Ollama drops the rest without a word.

    Bytes would not do: indented code, or Hindi, can take three times as many for a token as English.
    """
    read = usage.input_tokens + usage.cached_tokens  # some servers count these apart
    if read < 1000 or estimate_input(prompt) < 1.25 * read:
        return False
    asked = {**(prompt.settings.extra_body or {}), **(prompt.settings.responses_body or {})}
    if asked.get("truncation") == "auto" or asked.get("transforms") or asked.get("truncate_prompt_tokens"):
        return False  # the caller wants it cut
    # A chat template leaves out earlier thinking.
    texts = (split_thinking(m.text)[1] if m.role == "assistant" else m.text for m in prompt.messages)
    words = sum(len(_WORD.findall(text)) for text in texts)
    return read < words * (0.95 if fills_a_context(read) else 0.7)


@dataclass
class Habits:
    """What one model's past replies say about its next."""

    seller: str | None = None  # the price table's name for its provider
    starts_inside_thinking: bool = False  # its chat template opens the block, so a reply only closes it
    hidden_tokens: float = 0.0  # the thinking that it bills and does not show, as a running mean
    output_tokens: float = 0.0  # as a running mean
    cached_share: float = 0.0  # of its input, as a running mean
    markup: float = 1.0  # the cost that it reports over the cost by our rates; the highest, fading
    _longest: float = 0.0  # of its outputs with no limit but ours, fading
    _overrun: float = 0.0  # past a limit, fading: some servers ignore it
    # Input past its bound, fading, by whether the prompt had media. Some servers add a long prompt of their own.
    _surplus: dict[bool, float] = field(default_factory=lambda: {False: 0.0, True: 0.0})
    _input_ratio: float = 1.0  # counted over estimated
    _replies: int = 0
    _wary: int = 1  # replies that must still start plainly before its text is streamed
    _context: int = _SMALLEST_CONTEXT  # that it is known to have

    @property
    def long_answer(self) -> int:
        return round(2 * self._longest)

    @property
    def overrun(self) -> int:
        return round(2 * self._overrun)

    def surplus(self, prompt: Prompt) -> int:
        return round(2 * max(self._surplus[False], self._surplus[has_media(prompt)]))

    def may_start_inside_thinking(self) -> bool:
        return self._wary > 0 and not self.starts_inside_thinking and self.seller not in _MAKERS

    def may_cut(self, prompt: Prompt) -> bool:
        """Whether the prompt is longer than any that this unlisted model has been seen to read whole."""
        return self.seller is None and estimate_input(prompt) > self._context

    def note(self, prompt: Prompt, usage: Usage, seen_tokens: int, limit_is_ours: bool) -> None:
        self._replies += 1
        weight, limit = max(1 / self._replies, 0.05), prompt.settings.max_tokens
        hidden = min(usage.reasoning_tokens, max(usage.output_tokens - seen_tokens, 0))
        self.hidden_tokens += weight * (hidden - self.hidden_tokens)
        self.output_tokens += weight * (usage.output_tokens - self.output_tokens)
        self.cached_share += weight * (usage.cached_tokens / usage.input_tokens - self.cached_share)
        if not has_media(prompt):
            ratio = min(max(usage.input_tokens / estimate_input(prompt), 0.5), 2)
            self._input_ratio += weight * (ratio - self._input_ratio)
        self._longest = max(self._longest * _FADING, usage.output_tokens if limit_is_ours or not limit else 0)
        self._overrun = max(self._overrun * _FADING, usage.output_tokens - limit if limit else 0)

    def note_read_whole(self, prompt: Prompt) -> None:
        self._context = max(self._context, _context_for(estimate_input(prompt)))

    def note_start(self, inside_thinking: bool) -> None:
        self.starts_inside_thinking = inside_thinking
        self._wary = _WARY_REPLIES if inside_thinking else self._wary - 1

    def note_input(self, prompt: Prompt, surplus: int) -> None:
        kind = has_media(prompt)
        self._surplus[kind] = max(self._surplus[kind] * _FADING, surplus)

    def note_cost(self, reported: float, expected: float | None) -> None:
        self.markup = max(self.markup * _FADING, reported / expected if expected else 1.0, 1.0)

    def input_tokens(self, prompt: Prompt) -> int:
        media = sum(len(message.media) for message in prompt.messages)
        return round(estimate_input(prompt) * self._input_ratio) + media * _MEDIA_TOKENS

    def worst_case(self, prompt: Prompt, limit: int | None) -> Usage:
        """A generous guess for an attempt under no cap."""
        media = sum(len(message.media) for message in prompt.messages)
        tokens = size_of(_text(prompt)) + TEMPLATE_TOKENS + media * _MEDIA_TOKENS
        return Usage(tokens, limit + self.overrun if limit else max(_UNLIMITED_TOKENS, self.long_answer))


def _context_for(tokens: int) -> int:
    return 2 ** (tokens - 1).bit_length()


def _text(prompt: Prompt) -> str:
    pieces = [message.text for message in prompt.messages]
    pieces += [call.id + call.name + call.arguments for message in prompt.messages for call in message.tool_calls]
    pieces += [str(message.extra.get("reasoning_content", "")) for message in prompt.messages]
    schemas = [*prompt.settings.tools, prompt.settings.response_format]
    return "".join(pieces + [json.dumps(schema, default=str) for schema in schemas if schema])
