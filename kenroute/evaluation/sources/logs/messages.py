"""A logged request's messages and settings, and its reply's answer and token counts.

What has the look of a request or a reply is never taken for text: it is read as messages, or its call is left out.
"""

import re
from typing import Any

from kenroute.evaluation.sources.logs.dialects import (
    as_chat,
    chat_messages,
    is_message,
    pair_results,
)
from kenroute.evaluation.sources.logs.entries import (
    FAILED,
    NO_HISTORY,
    NO_TEXT,
    UNKNOWN,
    LeftOut,
    amount,
    at,
    first,
    nested,
)
from kenroute.evaluation.sources.questions.outcomes import COUNTS, tool_calls
from kenroute.messages.thinking import split_thinking
from kenroute.models.remote.replies import logprobs
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.usage import read_usage
from kenroute.records import Json, not_null

_PROMPTS = ("input", "prompt", "prompts", "contents")
_SYSTEMS = ("system", "instructions", "systemInstruction", "system_instruction", "system_prompt")
_FINISHES = ("finish_reason", "finishReason", "stop_reason", "stopReason")
# JSON, or an object as some language prints it, whole or cut short, with a field that wraps a model's words.
_STRUCTURE = re.compile(
    r"""\s*+"?(?:[\[{]|\(["']|[A-Za-z][\w.]*+\(\w++=|\w++=["'\[]|data: ?\{|<[\w.]++ object)"""
    r"""|.{0,30}?\{["'](?:role|choices)["']:"""
)
_WRAPPING = re.compile(
    r"""(?:[{,(\[]\s*+\\*+["']?|^)(?:role|contents?|parts|blocks|choices|candidates|messages?|generations|kwargs"""
    r"""|outputs?|(?:output_?|generated_)?text|completion|delta|usage|tool_?(?:calls?|use)\w*|function_?call|arguments"""
    r"""|(?:finish|stop|done)_?reason|\w+_tokens)\\*+["']?\s*+[:=]| object at 0x""",
    re.IGNORECASE,
)


def is_envelope(text: str) -> bool:
    return bool(_STRUCTURE.match(text) and _WRAPPING.search(text))


def prompt_of(request: Any, system: Any = None) -> list[Json]:
    """Chat messages from a request's body, a list of messages or plain text."""
    is_text = isinstance(request, str) and not is_envelope(request)  # which may happen to be JSON
    given = request if is_text else nested(request)
    if not (given.strip() if is_text else given):
        raise LeftOut(NO_TEXT)
    if isinstance(given, dict) and not is_message(given):
        if not (inner := nested(given.get("messages")) or first(given, *_PROMPTS)):
            raise LeftOut(UNKNOWN)
        return prompt_of(inner, system or first(given, *_SYSTEMS) or first(given.get("config"), *_SYSTEMS))
    if isinstance(given, list) and len(given) == 1 and not isinstance(given[0], dict):  # a batch of one
        return prompt_of(given[0], system)
    if is_text:
        given = {"role": "user", "content": given}
    items = given if isinstance(given, list) else [given]
    if system:
        items = [{"role": "system", "content": _system_content(system)}, *items]
    messages = chat_messages(items)
    pair_results(messages)
    return messages


def _system_content(system: Any) -> Any:
    """Text, which may happen to be JSON, or parts."""
    parts = at(system, "parts") or nested(system)
    return parts if not isinstance(system, str) or at(parts, 0, "type") == "text" else system


def outcome_of(reply: Any, usage: Any = None, cost: Any = None) -> Json:
    """From a response's body, a message or plain text. A cost of 0 is how logs say that they know no price."""
    body = nested(reply)
    if body in (None, {}, [], ""):
        raise LeftOut(NO_TEXT)
    if isinstance(reply, str) and not is_envelope(reply):  # text, which may happen to be JSON
        body = _said(reply)
    if not isinstance(body, list | dict):
        raise LeftOut(UNKNOWN)
    if at(body, "choices") == [] or at(body, "error") or at(body, "status") in ("failed", "cancelled"):
        raise LeftOut(FAILED)
    if at(body, "previous_response_id"):
        raise LeftOut(NO_HISTORY)
    choice, items = _reply_items(body)
    messages = chat_messages(items) or [_said("")]  # it may only have reasoned
    message = messages[-1]
    answer, calls = message["content"], tool_calls(message.get("tool_calls"))
    if message["role"] != "assistant" or not isinstance(answer, str):
        raise LeftOut(UNKNOWN)
    said = first(choice, *_FINISHES) or first(as_chat(items[-1]), *_FINISHES)
    said = str(said or at(body, "incomplete_details", "reason"))
    finish = finish_of(said.replace("-", "_"))
    if finish == "broken":
        raise LeftOut(FAILED)
    if not (answer or calls) and (finish is None or "tool" in said or items[-1].get("audio")):
        raise LeftOut(NO_TEXT)
    cost = amount(cost)
    if not cost and (billed := read_usage(at(body, "usage"))):
        cost = billed.reported_cost
    # The provider's own block wins, since a log's columns leave out thinking that is billed apart.
    tokens = tokens_of(usage) | tokens_of(at(body, "usage"))
    outcome = {
        "answer": answer,
        "tool_calls": calls,
        "finish_reason": None if finish == "stop" else finish,
        "mean_logprob": None if calls else _mean_logprob(choice, items[-1], answer, tokens),
        "cost": cost or None,
    }
    return not_null(outcome) | tokens


def _said(content: Any) -> Json:
    return {"role": "assistant", "content": content}


def _reply_items(body: Any) -> tuple[Any, list[Any]]:
    """What says why the reply ended, and the reply's messages."""
    if isinstance(body, list):
        if at(body, 0, "message"):  # choices
            return _reply_items(body[0])
        return None, body if any(map(is_message, body)) else [_said(body)]
    if is_message(body):
        return body, [body]
    choice = at(body, "choices", 0) or at(body, "candidates", 0) or body
    if choice is not body and isinstance(choice.get("text"), str):  # a legacy completion
        return choice, [_said(choice["text"])]
    inner = at(choice, "output", "message") or first(choice, "message", "content", "output")
    if isinstance(inner, dict):
        return choice, [{"role": "assistant", **inner}]
    if isinstance(inner, list) and inner:
        return choice, _reply_items(inner)[1]
    raise LeftOut(UNKNOWN)


def _mean_logprob(choice: Any, item: Json, text: str, tokens: Json) -> float | None:
    """Over the answer's own tokens, as when the model is served."""
    entries = at(choice, "logprobs", "content") or at(item, "content", 0, "logprobs") or []
    thinking, answer = split_thinking(text)
    if thinking or first(item, "reasoning", "reasoning_content") or tokens.get("reasoning_tokens"):
        entries = logprobs.of_answer(entries, answer) if answer.strip() else []
    found = logprobs.values(entries)
    return None if found is None else float(found.mean())


def tokens_of(usage: Any) -> Json:
    """Counted as a live reply's are. A table's cells hold the numbers as text."""
    usage = nested(usage)
    if not isinstance(usage, dict) or first(usage, "completion_tokens", "output_tokens") is None:
        return {}
    block = {name: amount(value) if name.endswith("tokens") else nested(value) for name, value in usage.items()}
    counts = read_usage(block)
    if not counts or not counts.input_tokens:  # no call reads nothing: the log has no counts
        return {}
    return {name: getattr(counts, name) for name in COUNTS if getattr(counts, name) or name == "output_tokens"}
