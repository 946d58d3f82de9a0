"""A stand-in for a provider, with a prompt cache for each model and a bill that owes nothing to kenroute's code."""

import hashlib
import json
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from benchmarks.support.upstream import Say, Upstream
from kenroute import Router

LIFETIME, LEAST = 300, 1024  # seconds since the last use; tokens


def priced(per_million, marked=True):
    """Reads cost a tenth. A provider that wants marks charges a quarter more for writes."""
    price = {"input_per_million": per_million, "output_per_million": 5 * per_million}
    price["cached_per_million"] = per_million / 10
    return price | ({"cache_write_per_million": 1.25 * per_million} if marked else {})


def text_of(message):
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return text + "".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())


def with_mark(messages):
    """As an agent sends them: the last message asks for everything so far to be kept."""
    part = {"type": "text", "text": text_of(messages[-1]), "cache_control": {"type": "ephemeral"}}
    return [*messages[:-1], messages[-1] | {"content": [part]}]


class Provider:
    """A step for an `Upstream`. `answer(body)` gives a `Say`, whose `usage[1]` is the tokens written.

    Its clock, `now`, stands still unless it is set. A character counts as `scale` / 4 tokens.
    """

    def __init__(self, prices, answer, scale=1):
        self.prices, self.answer, self.scale = prices, answer, scale
        self.now = self.bill = 0.0
        self.read = self.cached = 0
        self._kept, self._lock = {}, threading.Lock()

    def __call__(self, request):
        return self.complete(request.body)[0]

    def complete(self, body):
        price, say = self.prices[body["model"]], self.answer(body)
        tools = json.dumps(body.get("tools", ""))
        prefix, tokens, cached, ends = hashlib.sha256(f"{body['model']}{tools}".encode()), len(tools) // 4, 0, []
        for message in body["messages"]:
            text = text_of(message)
            prefix.update(f"{message['role']}\0{text}".encode())
            tokens += len(text) * self.scale // 4 + 4
            ends += [(prefix.digest(), tokens)] if tokens >= LEAST else []
        wants_marks = "cache_write_per_million" in price
        if wants_marks and "cache_control" not in json.dumps(body["messages"][-1]):
            ends = []
        with self._lock:
            for name, size in ends:
                cached = size if self._kept.get(name, -1) >= self.now else cached
                self._kept[name] = self.now + LIFETIME
            stored = tokens - cached if wants_marks and ends else 0
            cost = (tokens - cached - stored) * price["input_per_million"] + cached * price["cached_per_million"]
            cost += stored * price.get("cache_write_per_million", 0) + say.usage[1] * price["output_per_million"]
            self.bill, self.read, self.cached = self.bill + cost / 1e6, self.read + tokens, self.cached + cached
        return replace(say, usage=(tokens, say.usage[1]), cache=(cached, stored)), cost / 1e6


def in_time(conversations):
    """Each conversation is a list of (seconds, request)."""
    return sorted((step for conversation in conversations for step in conversation), key=lambda step: step[0])


def litellm_log(provider, model, conversations):
    """The conversations as one model answers them, with no ids."""
    for number, (provider.now, request) in enumerate(in_time(conversations)):
        say, cost = provider.complete({"model": model, **request})
        calls = [{"id": "c", "function": {"name": name, "arguments": given}} for name, given in say.tool_calls]
        usage = {"prompt_tokens": say.usage[0], "completion_tokens": say.usage[1]}
        usage["prompt_tokens_details"] = {"cached_tokens": say.cache[0], "cache_write_tokens": say.cache[1]}
        message = {"role": "assistant", "content": say.text, "tool_calls": calls}
        yield {
            "id": f"call-{number}",
            "model": model,
            "startTime": provider.now,
            "messages": request["messages"],
            "model_parameters": {name: value for name, value in request.items() if name != "messages"},
            "response": {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage},
            "response_cost": cost,
        }


def served(policy, provider, conversations):
    """Each request with its result. The router's memory goes by the provider's clock."""
    clock, found = SimpleNamespace(time=lambda: provider.now), []
    with mock.patch("kenroute.router.warmth.time", clock), Router(policy) as router:
        for provider.now, request in in_time(conversations):
            settings = {name: value for name, value in request.items() if name != "messages"}
            found.append((request, router.ask(request["messages"], **settings)))
    return found


class Hosted(Upstream):
    """One address, behind which `fresh` puts a provider with empty caches and no bill."""

    def __init__(self, prices, answer, scale=1):
        self._made = prices, answer, scale
        self.fresh()
        super().__init__(lambda request: self.provider(request), keep=False)

    def fresh(self):
        self.provider = Provider(*self._made)
        return self.provider


def calling(name, arguments, written=60):
    return Say(None, tool_calls=((name, json.dumps(arguments)),), usage=(0, written), logprob=None)
