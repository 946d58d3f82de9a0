"""Anthropic's Messages format: the request's body, and the reading of a reply."""

import json
from typing import Any

from kenroute.messages import anthropic, claude_blocks
from kenroute.messages.fields import text_part
from kenroute.messages.queries import BOOKKEEPING_FIELDS
from kenroute.messages.transcript import CLAUDE_THINKING
from kenroute.models.backend import Prompt
from kenroute.models.remote.quirks import BUDGET, NO_BUDGET, NO_MARKS, ONE_SYSTEM
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.reshaping import one_system
from kenroute.records import Json, filled, not_null, parsed, without

PATH = "/messages"
HEADERS = {"anthropic-version": "2023-06-01"}
HINTS = ("thinking", "context_management", "metadata", "speed", "inference_geo", "diagnostics")
_NO_COUNTERPART = (
    *("seed", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "logit_bias", "verbosity"),
    *(name for name in BOOKKEEPING_FIELDS if name not in ("user", "cache_control")),
)
_OWN = (*HINTS, "output_config", "service_tier", "cache_control", "tools")  # which the chat form does not hold whole
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192}  # tokens of thinking
_THINKING = ("thinking", "redacted_thinking")
_READ = ("text", "tool_use", *_THINKING)
_APPENDED = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
_APPENDED |= {"input_json_delta": "partial_json"}


def request(prompt: Prompt, fields: Json, needs: set[str], streamed: bool) -> Json:
    system, turns = claude_blocks.conversation(one_system(prompt.messages))
    if (fields.get("response_format") or {}).get("type") == "json_object":
        system.append(text_part("Reply with one JSON object, and nothing else."))
    body = {"model": fields["model"], "messages": turns, **filled({"system": system}), **_renamed(fields)}
    if prompt.native and prompt.native.api == "messages":
        body |= {name: value for name, value in prompt.native.body.items() if name in _OWN}
    else:
        is_continued = len(turns) > 1 or "tools" in body or "prompt_cache_key" in fields
        if is_continued and NO_MARKS not in needs and not claude_blocks.is_marked(body):
            claude_blocks.mark_end(turns)  # the other APIs cache unasked
        may_think = body.get("tool_choice", {}).get("type") not in ("any", "tool") and body.get("temperature", 1) == 1
        if "effort" in body.get("output_config", ()) and may_think:
            body.setdefault("thinking", {"type": "adaptive"})
    return _thinking_fitted(body, needs) | filled({"stream": streamed})


def passed(prompt: Prompt, changed: Json, needs: set[str], streamed: bool) -> Json:
    assert prompt.native
    body = without(prompt.native.body, [name for name in changed if name != "tools"])
    if "reasoning_effort" in changed and body.get("output_config"):
        body["output_config"] = without(body["output_config"], ["effort"])
    for name, value in _renamed(not_null(without(changed, ["tools"]))).items():
        body[name] = {**body.get(name, {}), **value} if name == "output_config" else value
    kept = [block for turn in prompt.messages for block in turn.extra.get(CLAUDE_THINKING, ())]
    states = {block.get("signature") or block.get("data") for block in kept}
    turns = [_as_sent(turn, states, ONE_SYSTEM in needs) for turn in body["messages"]]
    if "tool_choice" in changed:  # it is asked for in words
        turns.append({"role": "user", "content": prompt.messages[-1].text})
    body["messages"] = [turn for turn in turns if turn["content"] != []]
    if streamed != bool(body.get("stream")):
        body["stream"] = streamed
    return _thinking_fitted(body, needs)


def _as_sent(turn: Json, states: set[Any], has_one_system: bool) -> Json:
    """Without another model's thinking, and with its calls' ids in Claude's form."""
    if turn["role"] == "system" and has_one_system:
        return {"role": "user", "content": turn["content"]}
    if isinstance(turn["content"], str):
        return turn
    blocks = []
    for block in turn["content"]:
        if block["type"] in _THINKING and (block.get("signature") or block.get("data")) not in states:
            continue
        key = {"tool_use": "id", "tool_result": "tool_use_id"}.get(block["type"])
        blocks.append(block | {key: anthropic.call_id(block[key])} if key else block)
    return turn | {"content": blocks}


def _renamed(fields: Json) -> Json:
    body = without(fields, _NO_COUNTERPART)
    if "stop" in body:
        body["stop_sequences"] = body.pop("stop")
    if "user" in body:
        body["metadata"] = {"user_id": body.pop("user")}
    if "temperature" in body:
        body["temperature"] = min(body["temperature"], 1)
    if "tools" in body:
        body["tools"] = list(map(claude_blocks.tool, body["tools"]))
    if choice := claude_blocks.tool_choice(body.pop("tool_choice", None), body.pop("parallel_tool_calls", None)):
        body["tool_choice"] = choice
    effort, form = body.pop("reasoning_effort", "none"), body.pop("response_format", {})
    output = {} if effort == "none" else {"effort": "low" if effort == "minimal" else effort}
    if schema := (form.get("json_schema") or {}).get("schema"):
        output["format"] = {"type": "json_schema", "schema": claude_blocks.closed(schema)}
    return body | filled({"output_config": body.get("output_config", {}) | output})


def _thinking_fitted(body: Json, needs: set[str]) -> Json:
    """Older models take a budget of tokens and no effort, and newer ones the reverse."""
    thinking, output = body.get("thinking") or {}, body.get("output_config") or {}
    room = body.get("max_tokens", 0) - 1
    if BUDGET in needs:
        body = without(body, ["output_config"]) | filled({"output_config": without(output, ["effort"])})
        if thinking.get("type") == "adaptive":
            budget = min(_BUDGETS.get(output.get("effort", "medium"), 16_384), room // 2)
            body["thinking"] = thinking = {"type": "enabled", "budget_tokens": budget}
    elif NO_BUDGET in needs and thinking.get("type") == "enabled":
        body["thinking"] = thinking = without(thinking, ["budget_tokens"]) | {"type": "adaptive"}
    if thinking.get("budget_tokens", -1) > room >= 0:  # the limit was lowered
        body["thinking"] = thinking = thinking | {"budget_tokens": room // 2}
    if thinking.get("budget_tokens", _BUDGETS["minimal"]) < _BUDGETS["minimal"]:
        body = without(body, ("thinking", "context_management"))
    return body


def failure(body: Json) -> Any:
    """The error that a 200 holds, if any."""
    return body if body.get("type") == "error" or body.get("error") else None


def read(reply: Reply, body: Json, whole: bool) -> None:
    """Take a whole message or one event. A wrong shape raises TypeError, LookupError or AttributeError."""
    kind = "" if whole else body["type"]
    if whole:
        reply.body = body
        for block in body["content"]:
            _begin(reply, block)
            _end(reply, block)
    elif kind == "message_delta":
        usage = reply.body.get("usage", {}) | not_null(body.get("usage") or {})
        reply.body |= body["delta"] | {"usage": usage, "kenroute_ending": body}
    elif kind not in ("message_stop", "ping"):
        said = body["delta"] if kind == "content_block_delta" else {}
        reply.relay(body, binds=bool(said.get("thinking") or said.get("partial_json") or said.get("text", "").strip()))
        _read_event(reply, kind, body)
    if whole or kind in ("message_start", "message_delta"):
        usage = reply.body.get("usage") or {}
        reply.count(usage)
        reply.extras.searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or 0
        reply.served_by(reply.body.get("model"), usage.get("service_tier"))
        reply.finish = reply.body.get("stop_reason") or ("end_turn" if whole else None)


def _read_event(reply: Reply, kind: str, event: Json) -> None:
    if kind == "message_start":
        reply.body = event["message"] | {"content": []}
    elif kind == "content_block_start":
        reply.body["content"].append(dict(event["content_block"]))
        _begin(reply, event["content_block"])
    elif kind == "content_block_stop":
        _end(reply, reply.body["content"][event["index"]])
    elif kind == "content_block_delta":
        block, delta = reply.body["content"][event["index"]], event["delta"]
        if name := _APPENDED.get(delta["type"]):
            block[name] = (block.get(name) or "") + delta[name]
            _begin(reply, {"type": block["type"], name: delta[name]})
        elif delta["type"] == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]


def _begin(reply: Reply, block: Json) -> None:
    if block["type"] == "text":
        reply.write(block.get("text") or "")
    elif block["type"] == "thinking":
        reply.think(block.get("thinking") or "")


def _end(reply: Reply, block: Json) -> None:
    written = block.pop("partial_json", "")
    if written:
        block["input"] = parsed(written) or {}
    if block["type"] == "tool_use":
        function = {"name": block["name"], "arguments": written or json.dumps(block["input"])}
        reply.calls.add({"id": block["id"], "function": function}, is_whole=True)
    elif block["type"] in _THINKING:
        reply.state.setdefault(CLAUDE_THINKING, []).append(block)
        reply.think("", is_state=True)
    reply.has_unknown |= block["type"] not in _READ
