"""A logged request's settings in OpenAI's chat form, so that other models are asked as the application would ask."""

from contextlib import suppress
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.logs.dialects import chat_tools, gemini_format
from kenroute.evaluation.sources.logs.entries import NO_HISTORY, UNKNOWN, LeftOut, at, first, nested
from kenroute.messages import anthropic, responses
from kenroute.messages.conversation import CACHE_FIELDS
from kenroute.messages.fields import Fields
from kenroute.messages.queries import parse_settings
from kenroute.records import Json, filled, not_null, parsed

_STORED = ("previous_response_id", "conversation", "cachedContent", "cached_content")  # turns that the provider keeps
_SPELLINGS = {
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"),
    "temperature": ("temperature",),
    "top_p": ("top_p", "topP"),
    "frequency_penalty": ("frequency_penalty",),
    "presence_penalty": ("presence_penalty",),
    "stop": ("stop", "stop_sequences", "stopSequences"),
    "parallel_tool_calls": ("parallel_tool_calls",),
}


def settings_of(request: Any) -> Json:
    request = nested(request)
    if not isinstance(request, dict):
        return {}
    if first(request, *_STORED) or at(request, "prompt", "id"):
        raise LeftOut(NO_HISTORY)
    config = first(request, "config", "generationConfig", "generation_config", "inferenceConfig")
    listed = request.get("tools") or at(config, "tools") or at(request, "toolConfig", "tools")
    offered = [tool for tool in map(nested, nested(listed) or ()) if isinstance(tool, dict)]
    offered += nested(request.get("functions")) or ()
    tools = [one for tool in offered for one in chat_tools(tool)]
    choice = _tool_choice(nested(first(request, "tool_choice", "toolChoice")))
    form = request.get("response_format") or at(request, "text", "format") or gemini_format(config)
    form = _response_format(nested(form or at(request, "output_config", "format")))
    cache = filled({name: nested(request.get(name)) for name in CACHE_FIELDS})
    found = {"tools": tools, "tool_choice": tools and choice, "response_format": form, "extra_body": cache}
    return filled(found | {"reasoning_effort": _effort(request)}) | _sampling(config) | _sampling(request)


def _sampling(place: Any) -> Json:
    """Tracers write numbers as text, and a limit that was not set as "Infinity"."""
    found: Json = {}
    for name, value in not_null({name: first(place, *names) for name, names in _SPELLINGS.items()}).items():
        if isinstance(value, str):
            value = nested(value) if name == "stop" else parsed(value.lower())
        with suppress(InputError):
            if parse_settings({name: value}).given():
                found[name] = value
    return found


def _effort(request: Json) -> str | None:
    named = (
        request.get("reasoning_effort") or at(request, "reasoning", "effort") or at(request, "output_config", "effort")
    )
    budget = at(request, "thinking", "budget_tokens")
    return named if isinstance(named, str) else anthropic.effort(budget if isinstance(budget, int) else None)


def _tool_choice(choice: Any) -> Any:
    if name := first(choice, "name", "toolName"):
        kind = "custom" if choice.get("type") == "custom" else "function"
        return {"type": kind, kind: {"name": name}}
    if at(choice, "type") in ("auto", "any", "required", "none"):
        choice = choice["type"].replace("any", "required")
    return None if choice == "auto" else choice


def _response_format(form: Any) -> Json | None:
    kind = at(form, "type")
    if not form or "text" in (form, kind):
        return None
    if kind == "json_object" or at(form, "json_schema"):
        return form
    if kind in ("object", "array"):
        form = {"type": "json_schema", "schema": form}
    elif kind != "json_schema":
        raise LeftOut(UNKNOWN)
    return responses.response_format(Fields({"name": "reply", **form}))
