"""Prompts, replies and token counts in one form, from those of OpenAI, Anthropic, LangChain and OpenTelemetry."""

import json
from typing import Any

from kenroute.evaluation.logs.entries import FAILED, NO_TEXT, Record, Skip, amount, at, first, nested
from kenroute.evaluation.questions.outcomes import COUNTS, tool_calls
from kenroute.models.remote.replies import logprobs
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.usage import read_usage
from kenroute.thinking import split_thinking

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system"}
_TEXTS = ("text", "input_text", "output_text")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


def prompt_of(request: Any, system: Any = None) -> list[Record]:
    """Chat messages from a request's body, a list of messages or plain text."""
    given = nested(request)
    if isinstance(given, dict) and (inner := first(given, "messages", "input", "prompt", "prompts")):
        return prompt_of(inner, system or first(given, "system", "instructions"))
    if isinstance(given, list) and len(given) == 1 and not isinstance(given[0], dict):  # a batch of one
        return prompt_of(given[0], system)
    if not given or (isinstance(given, str) and not given.strip()):
        raise Skip(NO_TEXT)
    items = given if isinstance(given, list) else [given]
    if not all(map(_is_message, items)):  # text, which may happen to be JSON
        items = [{"role": "user", "content": _as_text(request)}]
    if system:
        parts = nested(system)
        items = [{"role": "system", "content": parts if at(parts, 0, "type") == "text" else system}, *items]
    return _messages(items)


def settings_of(request: Any) -> Record:
    """The tools and the output format, in OpenAI's chat form."""
    settings: dict[str, Any] = {}
    if tools := [_tool(tool) for tool in nested(at(request, "tools")) or () if isinstance(tool, dict)]:
        settings["tools"] = tools
        choice = at(request, "tool_choice")
        if name := at(choice, "name"):
            choice = {"type": "function", "function": {"name": name}}
        elif at(choice, "type") in ("auto", "any", "none"):
            choice = choice["type"].replace("any", "required")
        if choice and choice != "auto":
            settings["tool_choice"] = choice
    if at(request, "response_format", "type") in ("json_object", "json_schema"):
        settings["response_format"] = nested(at(request, "response_format"))
    elif kind := at(request, "text", "format", "type"):
        schema = {key: value for key, value in at(request, "text", "format").items() if key != "type"}
        if kind != "text":
            settings["response_format"] = {"type": kind, kind: schema} if schema else {"type": kind}
    return settings


def outcome_of(reply: Any, usage: Any = None, cost: Any = None) -> Record:
    """From a response's body, a message or plain text. A cost of 0 is how logs say that they know no price."""
    body = nested(reply)
    if body in (None, {}, [], ""):
        raise Skip(NO_TEXT)
    choice = at(body, "choices", 0)
    if at(body, "choices") == [] or (at(body, "error") and not isinstance(reply, str)):
        raise Skip(FAILED)
    if choice:
        items = [choice.get("message") or {"role": "assistant", "content": choice.get("text")}]
    elif _is_message(at(body, "output", 0)):
        items = body["output"]
    else:
        items = body if isinstance(body, list) else [body]
        if not all(map(_is_message, items)):
            items = [{"role": "assistant", "content": _as_text(reply)}]
    message = next((one for one in reversed(_messages(items)) if one["role"] == "assistant"), {})
    content = message.get("content") or ""
    answer = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    said = first(choice or items[-1], "finish_reason", "stop_reason") or at(body, "incomplete_details", "reason")
    finish = finish_of(str(said))
    if finish == "broken":
        raise Skip(FAILED)
    calls, billed = tool_calls(message.get("tool_calls")), read_usage(at(body, "usage"))
    # The provider's own block wins, since a log's columns leave out thinking that is billed apart.
    tokens = tokens_of(usage) | tokens_of(at(body, "usage"))
    outcome = {
        "answer": answer,
        "tool_calls": calls,
        "finish_reason": None if finish == "stop" else finish,
        "mean_logprob": None if calls else _mean_logprob(choice, items[-1], answer, tokens),
        "cost": amount(cost) or (billed and billed.reported_cost) or None,
    }
    return {name: value for name, value in outcome.items() if value is not None} | tokens


def _mean_logprob(choice: Any, item: Record, text: str, tokens: Record) -> float | None:
    """Over the answer's own tokens, as when the model is served."""
    entries = at(choice, "logprobs", "content") or at(item, "content", 0, "logprobs") or []
    thinking, answer = split_thinking(text)
    if thinking or first(item, "reasoning", "reasoning_content") or tokens.get("reasoning_tokens"):
        entries = logprobs.of_answer(entries, answer) if answer.strip() else []
    found = logprobs.values(entries)
    return None if found is None else float(found.mean())


def tokens_of(usage: Any) -> Record:
    """Counted as a live reply's are. A table's cells hold the numbers as text."""
    usage = nested(usage)
    if not isinstance(usage, dict) or first(usage, "completion_tokens", "output_tokens") is None:
        return {}
    block = {name: amount(value) if name.endswith("tokens") else nested(value) for name, value in usage.items()}
    counts = read_usage(block)
    if not counts or not counts.input_tokens:  # no call reads nothing: the log has no counts
        return {}
    return {name: getattr(counts, name) for name in COUNTS if getattr(counts, name) or name == "output_tokens"}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("type") in ("function_call", "function_call_output", "reasoning") or {"lc", "kwargs"} <= item.keys():
        return True
    if item.get("type") in ("human", "ai", "system", "tool"):
        return "content" in item or "data" in item
    return item.get("role") in ("user", "assistant") or ("role" in item and ("content" in item or "parts" in item))


def _messages(items: list[Record]) -> list[Record]:
    messages: list[Record] = []
    for item in items:
        kind = item.get("type")
        if "lc" in item:  # LangChain's serialised form, which ends its id with the class, such as AIMessageChunk
            role = item["id"][-1].lower().partition("message")[0]
            messages += _message({"role": role, **item["kwargs"]})
        elif kind == "function_call_output":
            messages += _message({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind == "function_call":  # the Responses API lists each call of one turn apart
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(_tool_call(item))
        elif kind != "reasoning":
            messages += _message({"role": kind, **item.get("data", item)})
    return messages


def _message(item: Record) -> list[Record]:
    """One message, after those of any tool results that it holds as parts."""
    content = item.get("content") or item.get("parts") or item.get("refusal") or ""
    results, parts = [], []
    calls = [_tool_call(call) for call in item.get("tool_calls") or ()]
    for part in content if isinstance(content, list) else [_as_text(content)]:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type", "text")
        if kind in (*_TEXTS, "refusal"):
            parts.append({"type": "text", "text": first(part, "text", "content", "refusal") or ""})
        elif kind in ("tool_use", "tool_call", "function_call"):
            if not item.get("tool_calls"):
                calls.append(_tool_call(part))
        elif kind in ("tool_result", "tool_call_response"):
            result = first(part, "content", "response", "result") or ""
            result = result if at(result, 0, "type") == "text" else _as_text(result)
            results += _message({"role": "tool", "tool_call_id": first(part, "tool_use_id", "id"), "content": result})
        elif kind not in _THOUGHTS:
            parts.append(_media(part))
    only_text = all(part["type"] == "text" for part in parts)
    text = "\n".join(part["text"] for part in parts) if only_text else parts
    message = {"role": _ROLES.get(item["role"], item["role"]), "content": text}
    if calls:
        message["tool_calls"] = calls
    if item.get("tool_call_id"):
        message["tool_call_id"] = item["tool_call_id"]
    return results if results and not parts else [*results, message]


def _media(part: Record) -> Record:
    url = first(part, "image", "image_url", "uri") or at(part, "source", "url")
    if data := at(part, "source", "data"):
        url = f"data:{part['source'].get('media_type')};base64,{data}"
    if isinstance(url, str) and "image" in (part["type"].removeprefix("input_"), part.get("modality")):
        return {"type": "image_url", "image_url": {"url": url}}
    return part


def _tool_call(call: Record) -> Record:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = _as_text(first(function, "arguments", "args", "input") or {})
    named = {"name": first(function, "name", "function"), "arguments": arguments}
    return {"id": first(call, "call_id", "id") or "call", "type": "function", "function": named}


def _tool(tool: Record) -> Record:
    if "function" in tool or tool.get("type", "function") not in ("function", "custom"):
        return tool
    described = {"name": tool.get("name"), "description": tool.get("description")}
    described["parameters"] = first(tool, "parameters", "input_schema")
    return {"type": "function", "function": {key: value for key, value in described.items() if value}}
