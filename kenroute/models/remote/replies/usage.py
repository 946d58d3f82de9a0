"""A provider's usage block, with every token counted once."""

import math
from typing import Any

from kenroute.records import Json, Usage

_TICKS_PER_DOLLAR = 1e10  # xAI's unit
_INPUTS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
_OUTPUTS = ("completion_tokens_details", "output_tokens_details", "output_token_details")


def read_usage(block: Any) -> Usage | None:
    """Of chat completions, Responses or LangChain. None if the block holds no counts."""
    if not isinstance(block, dict):
        return None
    read, written = _count(block, "prompt_tokens", "input_tokens"), _count(block, "completion_tokens", "output_tokens")
    total = _count(block, "total_tokens")
    if not (read or written):
        return None
    inputs, outputs = _details(block, *_INPUTS), _details(block, *_OUTPUTS)
    cached = _count(inputs, "cached_tokens", "cache_read", "flex_cache_read", "priority_cache_read")
    cached = cached or _count(block, "prompt_cache_hit_tokens", "cache_read_input_tokens", "cached_tokens")
    stored = _count(inputs, "cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens")
    stored = stored or _count(inputs, "cache_creation", "flex_cache_creation", "priority_cache_creation")
    stored = stored or _count(block, "cache_creation_input_tokens", "cache_write_tokens")
    thought = _count(outputs, "reasoning_tokens", "reasoning", "flex_reasoning", "priority_reasoning")
    thought = thought or _count(block, "reasoning_tokens")

    # Anthropic's own counts leave the cache's tokens out of the input, and some gateways pass them on so.
    is_anthropic = "cache_read_input_tokens" in block or "cache_creation_input_tokens" in block
    is_apart = total == read + written + cached + stored or "input_tokens" in block
    if cached + stored > read or (is_anthropic and is_apart):
        read += cached + stored
    # OpenAI counts thinking inside the output. xAI reports it apart, and Gemini only in the total.
    if read and total - read > written:
        thought, written = max(thought, total - read - written), total - read
    elif thought > written:
        written += thought
    return Usage(read, written, cached, stored, thought, _cost(block))


def read_audio(block: Json) -> tuple[int, int]:
    """The tokens of the input, and of the output, that were sound."""
    inputs, outputs = _details(block, *_INPUTS), _details(block, *_OUTPUTS)
    return _count(inputs, "audio_tokens", "audio"), _count(outputs, "audio_tokens", "audio")


def _count(block: Json, *names: str) -> int:
    for name in names:
        if name in block and _is_amount(block[name]) and 0 < block[name] < 2**40:
            return int(block[name])
    return 0


def _details(block: Json, *names: str) -> Json:
    return next((block[name] for name in names if isinstance(block.get(name), dict)), {})


def _cost(block: Json) -> float | None:
    if _is_amount(block.get("cost_in_usd_ticks")):
        return block["cost_in_usd_ticks"] / _TICKS_PER_DOLLAR
    cost: Any = block.get("cost")
    if isinstance(cost, dict):  # Perplexity
        cost = cost.get("total_cost")
    if not _is_amount(cost):
        return None
    # With the user's own key, OpenRouter's cost is only its fee. Otherwise it already holds the provider's.
    upstream: Any = _details(block, "cost_details").get("upstream_inference_cost")
    return float(cost + upstream if block.get("is_byok") and _is_amount(upstream) else cost)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
