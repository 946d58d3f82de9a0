"""A strict stand-in that speaks all three APIs, caches by prefix and keeps a bill.

`answer(request)` gives a `Turn`. The stand-in refuses what the provider of that API is documented to refuse.
"""

import hashlib
import json
import re
import uuid
from dataclasses import dataclass, field

from benchmarks.support.upstream import DONE, Fail, Raw, event

SIGNATURE = "signed-by-the-stand-in"
RATES = {"input_per_million": 3, "output_per_million": 15, "cached_per_million": 0.3}


@dataclass
class Turn:
    text: str = ""
    calls: tuple = ()  # (name, arguments); for a custom tool, the arguments are text
    thinking: str = ""
    items: tuple = ()  # more blocks or items, as they are
    fields: dict = field(default_factory=dict)  # more fields of the reply


def api_of(request):
    return request.path.partition("?")[0].rpartition("/")[2].replace("completions", "chat")


def turns_of(request):
    return request.body.get("messages") or request.body["input"]


def blocks_in(value):
    """Every object, however deep."""
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from blocks_in(inner)


def results_in(request):
    kinds = ("tool_result", "function_call_output", "custom_tool_call_output")
    return [one for one in blocks_in(turns_of(request)) if one.get("type") in kinds or one.get("role") == "tool"]


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


class StandIn:
    def __init__(self, answer, most_output=64_000, gap=0):
        self.answer, self.most_output, self.gap = answer, most_output, gap
        self.refusals, self.read, self.cached, self.bill, self._kept = [], 0, 0, 0.0, set()

    def __call__(self, request):
        api, body = api_of(request), request.body
        if why := self._refusal(api, body):
            self.refusals.append(why)
            return Fail(400, {"type": "error", "error": {"type": "invalid_request_error", "message": why}})
        turn = self.answer(request)
        if not isinstance(turn, Turn):
            return turn
        whole, events = getattr(self, f"_{api}")(request, turn, *self._charge(api, request))
        return Raw(events, gap=self.gap) if body.get("stream") else Fail(200, whole)

    def _refusal(self, api, body):
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens") or 0
        if limit > self.most_output:
            return f"max_tokens: {limit} > {self.most_output}, which is the maximum allowed number of output tokens"
        turns = body.get("messages") or body["input"]
        if api != "messages" and any("cache_control" in one for one in blocks_in([turns, body.get("tools")])):
            return "Unknown parameter: 'cache_control'."
        if api == "chat":
            if any(turn["role"] == "system" for turn in turns[1:]):
                return "System message must be at the beginning."
            return any(tool["type"] != "function" for tool in body.get("tools", ())) and "Invalid 'tools[0].type'."
        for block in blocks_in(turns):
            state = block.get("signature") or block.get("data") or block.get("encrypted_content")
            if block.get("type") in ("thinking", "redacted_thinking", "reasoning") and state != SIGNATURE:
                return "Invalid `signature` in `thinking` block"
            if block.get("type") == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
                return "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
        return api == "messages" and not limit and "max_tokens: Field required"

    def _charge(self, api, request):
        """Messages keeps a prompt only up to a mark; the others keep all of it."""
        body, prefix, tokens, cached, seen = request.body, hashlib.sha256(), 0, 0, []
        turns = turns_of(request) if isinstance(turns_of(request), list) else [turns_of(request)]
        for piece in [body.get("tools"), body.get("system"), body.get("instructions"), *turns]:
            text = json.dumps(piece, sort_keys=True)
            is_marked = "cache_control" in text
            text = re.sub(r'"cache_control": \{[^}]*\}, ', "", text)
            prefix.update(f"{body['model']}{text}".encode())
            tokens += len(text) // 4
            cached = tokens if prefix.digest() in self._kept else cached
            seen.append(prefix.digest())
            if is_marked or api != "messages":
                self._kept.update(seen)
        self.read, self.cached = self.read + tokens, self.cached + cached
        self.bill += ((tokens - cached) * 3 + cached * 0.3 + 20 * 15) / 1e6
        return tokens, cached

    def _chat(self, request, turn, read, cached):
        calls = [
            {"id": f"functions.{name}:{uuid.uuid4().hex[:6]}", "type": "function", "index": index}
            | {"function": {"name": name, "arguments": json.dumps(given)}}
            for index, (name, given) in enumerate(turn.calls)
        ]
        usage = {"prompt_tokens": read, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": cached}}
        deltas = [{"reasoning_content": word} for word in _words(turn.thinking)]
        deltas += [{"content": word} for word in _words(turn.text)] + [{"tool_calls": [call]} for call in calls]
        message = {"role": "assistant", "content": turn.text, "tool_calls": calls}
        message |= {"reasoning_content": turn.thinking} if turn.thinking else {}
        finish = "tool_calls" if calls else "stop"
        whole = {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage, **turn.fields}
        return whole, [*map(event, deltas), event(finish=finish, **turn.fields), event(usage=usage), DONE]

    def _messages(self, request, turn, read, cached):
        blocks = [{"type": "thinking", "thinking": turn.thinking, "signature": SIGNATURE}] if turn.thinking else []
        blocks += [*turn.items, *([{"type": "text", "text": turn.text}] if turn.text else [])]
        blocks += [{"type": "tool_use", "id": _id("toolu"), "name": name, "input": given} for name, given in turn.calls]
        usage = {"input_tokens": read - cached, "cache_read_input_tokens": cached, "output_tokens": 20}
        head = {"id": _id("msg"), "type": "message", "role": "assistant", "model": request.body["model"], **turn.fields}
        stop = {"stop_reason": "tool_use" if turn.calls else "end_turn", "stop_sequence": None}
        events = [named("message_start", message=head | {"content": [], "usage": usage | {"output_tokens": 1}})]
        for index, block in enumerate(blocks):
            key = block["type"] if block["type"] in ("text", "thinking") else None
            deltas = [{"type": f"{key}_delta", key: word} for word in _words(block[key])] if key else []
            start = {"type": key, key: ""} if key else block
            if key == "thinking":
                deltas.append({"type": "signature_delta", "signature": SIGNATURE})
            if block["type"] == "tool_use":
                start, deltas = (
                    block | {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            events.append(named("content_block_start", index=index, content_block=start))
            events += [named("content_block_delta", index=index, delta=delta) for delta in deltas]
            events.append(named("content_block_stop", index=index))
        events += [named("message_delta", delta=stop, usage={"output_tokens": 20}), named("message_stop")]
        return head | stop | {"content": blocks, "usage": usage}, events

    def _responses(self, request, turn, read, cached):
        summary, part = {"type": "summary_text", "text": turn.thinking}, {"type": "output_text", "annotations": []}
        thought = {"type": "reasoning", "id": _id("rs"), "summary": [summary], "encrypted_content": SIGNATURE}
        said = {"type": "message", "id": _id("msg"), "role": "assistant", "status": "completed"}
        items = [*([thought] if turn.thinking else []), *turn.items]
        items += [said | {"content": [part | {"text": turn.text}]}] if turn.text else []
        for name, given in turn.calls:
            call = {"type": "function_call", "arguments": json.dumps(given)}
            call = {"type": "custom_tool_call", "input": given} if isinstance(given, str) else call
            items.append(call | {"id": _id("fc"), "call_id": _id("call"), "name": name})
        usage = {"input_tokens": read, "output_tokens": 20, "input_tokens_details": {"cached_tokens": cached}}
        head = {"id": _id("resp"), "object": "response", "model": request.body["model"], **turn.fields}
        whole = head | {"status": "completed", "output": items, "usage": usage | {"total_tokens": read + 20}}
        events = [named("response.created", response=head | {"status": "in_progress", "output": []})]
        for index, item in enumerate(items):
            at = {"item_id": item.get("id"), "output_index": index}
            empty = {key: [] for key in ("content", "summary") if key in item and item not in turn.items}
            events.append(named("response.output_item.added", output_index=index, item=item | empty))
            if item is thought:
                kind = "response.reasoning_summary_text.delta"
                events += [named(kind, **at, summary_index=0, delta=word) for word in _words(turn.thinking)]
            elif item.get("id") == said["id"]:
                events.append(named("response.content_part.added", **at, content_index=0, part=part | {"text": ""}))
                events += [
                    named("response.output_text.delta", **at, content_index=0, delta=w) for w in _words(turn.text)
                ]
            events.append(named("response.output_item.done", output_index=index, item=item))
        return whole, [*events, named("response.completed", response=whole)]


def _words(text):
    return re.findall(r"\s*\S+", text)


def _id(kind):
    return f"{kind}_{uuid.uuid4().hex[:24]}"
