"""Strict stand-ins for hosted providers, as steps for an `Upstream`. Each refuses what its provider is documented to
refuse, reports usage in its provider's way, and keeps its own bill.

    with Upstream(gemini := Gemini()) as server: ...      # then gemini.bill, gemini.refusals

They share one scripted model. Offered tools, it calls the first until it has two results; then it answers.
"""

import json
import re
import threading
import uuid
from dataclasses import dataclass

from genai_prices import Usage, calc_price

from benchmarks.support.upstream import DONE, Fail, Raw, event

KEY = "made-up-key"
THOUGHT = "Could it be Porto? No, that is not it."
CHAT_FIELDS = {"model", "messages", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls"}
CHAT_FIELDS |= {"response_format", "reasoning_effort", "max_tokens", "max_completion_tokens", "temperature", "top_p"}
CHAT_FIELDS |= {"stop", "seed", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "user"}
MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "refusal", "annotations"}


class Refusal(Exception):
    def __init__(self, message, param=None, code=None, status=400):
        self.message, self.param, self.code, self.status = message, param, code, status


def count(text):
    return len(re.findall(r"\w{1,6}|[^\w\s]", text))


def text_of(content):
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


@dataclass
class Turn:
    """One reply, and the tokens that it truly took."""

    text: str
    call: dict | None
    finish: str
    read: int
    cached: int
    stored: int
    thought: int
    said: int
    secret: str  # the provider's state, which must come back with the call


class Provider:
    provider = name = ""
    fields, message_fields, call_fields = CHAT_FIELDS, MESSAGE_FIELDS, {"id", "type", "function"}
    charges_for_cache_writes = False

    def __init__(self, gap=0):
        self.gap = gap  # seconds between a stream's events
        self.refusals, self.bills = [], []  # a bill is (the question, dollars, whether the reply was whole)
        self._secrets, self._prefixes, self._lock = {}, set(), threading.Lock()

    @property
    def bill(self):
        return sum(dollars for _, dollars, _ in self.bills)

    def __call__(self, request):
        try:
            if request.headers.get("authorization") != f"Bearer {KEY}":
                raise Refusal("Incorrect API key provided.", code="invalid_api_key", status=401)
            return self.serve(request)
        except Refusal as refusal:
            self.refusals.append(refusal.message)
            return self.failure(refusal)

    def failure(self, refusal):
        error = {"message": refusal.message, "type": "invalid_request_error"}
        return Fail(refusal.status, {"error": error | {"param": refusal.param, "code": refusal.code}})

    def serve(self, request):
        body = request.body
        if not request.path.endswith("/chat/completions"):
            raise Refusal("Not found", status=404)
        calls = [call for message in body["messages"] for call in message.get("tool_calls") or ()]
        for blocks, known in (
            ([body], self.fields),
            (body["messages"], self.message_fields),
            (calls, self.call_fields),
        ):
            for name in (name for block in blocks for name in block if name not in known and block[name] is not None):
                raise self.unknown(name)
        self.check(body)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        turn = self.think(body["messages"], body.get("tools"), body.get("response_format"), limit)
        question = text_of(request.question)
        if body.get("stream"):
            return self.streamed(question, turn, self.events(turn, body.get("stream_options", {}).get("include_usage")))
        self.charge(question, turn, turn.said)
        message = {"role": "assistant", "content": turn.text or None, **self.state(turn)}
        if turn.call:
            message["tool_calls"] = [turn.call | self.call_state(turn)]
        choice = {"index": 0, "message": message, "finish_reason": turn.finish}
        head = {"id": "c", "object": "chat.completion", "created": 1, "model": self.name}
        return Fail(200, head | {"choices": [choice], "usage": self.usage(turn)})

    def think(self, messages, tools, form, limit):
        """A question may say how long to go on: "think 900", "say 200"."""
        texts = [text_of(message.get("content")) for message in messages]
        asked = dict(re.findall(r"(think|say) (\d+)", " ".join(texts)))
        results = [text for message, text in zip(messages, texts, strict=True) if message["role"] == "tool"]
        text, call = " ".join(["Lisbon.", *results, *["and so on"] * (int(asked.get("say", 0)) // 3)]), None
        if tools and len(results) < 2:
            function = {
                "name": tools[0].get("function", tools[0])["name"],
                "arguments": json.dumps({"n": len(results)}),
            }
            text, call = "", {"id": f"call_{uuid.uuid4().hex[:20]}", "type": "function", "function": function}
        elif form:
            text = json.dumps({"city": "Lisbon"})
        thought, said, finish = int(asked.get("think", 90)), count(text or json.dumps(call)), "stop"
        if limit and thought + said > limit:
            thought, said, text, call, finish = limit, 0, "", None, "length"
        prefix = texts[0] if messages[0]["role"] in ("system", "developer") else ""
        with self._lock:
            cached = count(prefix) if prefix in self._prefixes else 0
            self._prefixes.add(prefix)
        stored = count(prefix) - cached if self.charges_for_cache_writes else 0
        read, secret = sum(count(text) + 4 for text in texts) + count(json.dumps(tools or "")), uuid.uuid4().hex
        if call:
            self._secrets[call["id"]], finish = secret, "tool_calls"
        return Turn(text, call, finish, read, cached, stored, thought, said, secret)

    def cost(self, turn, said):
        cache = {"cache_read_tokens": turn.cached, "cache_write_tokens": turn.stored}
        usage = Usage(input_tokens=turn.read, output_tokens=turn.thought + said, **cache)
        return float(calc_price(usage, self.name, provider_id=self.provider).total_price)

    def charge(self, question, turn, said):
        with self._lock:
            self.bills.append((question, self.cost(turn, said), said == turn.said))

    def streamed(self, question, turn, events):
        """`events` gives (bytes, tokens). The model stops, and so does the bill, when the client leaves."""

        def pieces():
            said, is_charged = 0, False
            try:
                for piece, tokens in events:
                    said += tokens
                    if said == turn.said and not is_charged:
                        is_charged = True
                        self.charge(question, turn, said)
                    yield piece
            finally:
                if not is_charged:
                    self.charge(question, turn, said)

        return Raw(pieces(), gap=self.gap)

    def events(self, turn, wants_usage):
        yield event({"role": "assistant", "content": ""}), 0
        for delta in self.state_deltas(turn):
            yield event(delta), 0
        for word in re.findall(r"\s*\S+", turn.text):
            yield event({"content": word}), count(word)
        if turn.call:
            for piece in self.call_pieces(turn):
                yield event({"tool_calls": [piece]}), 0
        yield event(finish=turn.finish), turn.said if turn.call else 0
        if wants_usage:
            yield event(usage=self.usage(turn)), 0
        yield DONE, 0

    def call_pieces(self, turn):
        name, arguments = turn.call["function"].values()
        yield turn.call | {"index": 0, "function": {"name": name, "arguments": ""}}
        yield from ({"index": 0, "function": {"arguments": character}} for character in arguments)

    def made_calls(self, body):
        """(message, its first call, this provider's secret for it or None) for each turn that calls a tool."""
        turns = [message for message in body["messages"] if message.get("tool_calls")]
        return [(turn, turn["tool_calls"][0], self._secrets.get(turn["tool_calls"][0]["id"])) for turn in turns]

    def unknown(self, name):
        return Refusal(f"Unknown parameter: '{name}'.", name, "unknown_parameter")

    def check(self, body):
        pass

    def state(self, turn):
        return {}

    def state_deltas(self, turn):
        return []

    def call_state(self, turn):
        return {}

    def usage(self, turn):
        written = turn.thought + turn.said
        return {
            "prompt_tokens": turn.read,
            "completion_tokens": written,
            "total_tokens": turn.read + written,
            "prompt_tokens_details": {"cached_tokens": turn.cached},
            "completion_tokens_details": {"reasoning_tokens": turn.thought},
        }


class OpenAI(Provider):
    """A reasoning model, from the openai SDK's types and LiteLLM's adapter. Its tools need the Responses API."""

    provider, name = "openai", "gpt-5.6-terra"
    fields = CHAT_FIELDS | {"store", "verbosity", "metadata", "prompt_cache_key", "service_tier"}
    responses_fields = {"model", "input", "stream", "store", "include", "tools", "tool_choice", "parallel_tool_calls"}
    responses_fields |= {"reasoning", "text", "max_output_tokens", "instructions", "metadata", "user", "truncation"}

    def check(self, body):
        unsupported = "Unsupported parameter: '{}' is not supported with this model."
        if "max_tokens" in body:
            advice = " Use 'max_completion_tokens' instead."
            raise Refusal(unsupported.format("max_tokens") + advice, "max_tokens", "unsupported_parameter")
        if body.get("reasoning_effort") == "none":
            return
        if body.get("temperature", 1) != 1:
            value = f"'temperature' does not support {body['temperature']} with this model."
            raise Refusal(f"Unsupported value: {value} Only the default (1) value is supported.", "temperature")
        for name in body.keys() & {"top_p", "frequency_penalty", "presence_penalty", "logprobs", "stop"}:
            raise Refusal(unsupported.format(name), name, "unsupported_parameter")
        if body.get("tools"):
            where = f"Function tools with reasoning_effort are not supported for {self.name} in /v1/chat/completions."
            raise Refusal(f"{where} To use function tools, use /v1/responses or set reasoning_effort to 'none'.")

    def serve(self, request):
        if not request.path.endswith("/responses"):
            return super().serve(request)
        body = request.body
        for name in body.keys() - self.responses_fields:
            raise Refusal(f"Unsupported parameter: '{name}' is not supported with this model.", name)
        if any("name" not in tool for tool in body.get("tools", ())):
            raise Refusal("Missing required parameter: 'tools[0].name'.", "tools[0].name")
        messages = self.as_messages(body["input"])
        turn = self.think(
            messages, body.get("tools"), body.get("text", {}).get("format"), body.get("max_output_tokens")
        )
        question = text_of([message for message in messages if message["role"] == "user"][-1]["content"])
        response = self.response(turn, "reasoning.encrypted_content" in body.get("include", ()))
        if body.get("stream"):
            return self.streamed(question, turn, self.response_events(turn, response))
        self.charge(question, turn, turn.said)
        return Fail(200, response)

    def as_messages(self, items):
        messages = []
        for before, item in zip([{}, *items], items, strict=False):
            kind = item.get("type", "message")
            if kind == "reasoning" and item.get("encrypted_content") not in self._secrets.values():
                raise Refusal(
                    "The encrypted content for the item could not be verified.", code="invalid_encrypted_content"
                )
            if kind == "function_call" and before.get("encrypted_content") != self._secrets.get(item["call_id"]):
                raise Refusal("Item of type 'function_call' was provided without its required 'reasoning' item.")
            if kind == "message" and isinstance(item["content"], list):
                for part in (part for part in item["content"] if not part["type"].startswith(("input_", "output_"))):
                    raise Refusal(f"Invalid value: '{part['type']}'.", "input")
            if kind == "message":
                messages.append(item)
            elif kind == "function_call_output":
                messages.append({"role": "tool", "content": item["output"]})
        return messages

    def response(self, turn, encrypted):
        reasoning = {"id": "rs_1", "type": "reasoning", "summary": []}
        output = [reasoning | {"encrypted_content": turn.secret if encrypted else None}]
        if turn.call:
            output.append({"id": "fc_1", "type": "function_call", "call_id": turn.call["id"], **turn.call["function"]})
        elif turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            output.append(
                {"id": "m_1", "type": "message", "role": "assistant", "status": "completed", "content": content}
            )
        usage = {
            key.replace("prompt", "input").replace("completion", "output"): n for key, n in self.usage(turn).items()
        }
        cut = {"reason": "max_output_tokens"} if turn.finish == "length" else None
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": self.name, "error": None}
        status = {"status": "incomplete" if cut else "completed", "incomplete_details": cut}
        return head | status | {"output": output, "usage": usage}

    def response_events(self, turn, response):
        def named(kind, **fields):
            return f"event: response.{kind}\ndata: {json.dumps({'type': f'response.{kind}', **fields})}\n\n".encode()

        yield named("created", response=response | {"status": "in_progress", "output": [], "usage": None}), 0
        for index, item in enumerate(response["output"]):
            yield named("output_item.added", item=item, output_index=index), 0
            at = {"item_id": "m_1", "output_index": index, "content_index": 0, "logprobs": [], "sequence_number": 0}
            for word in re.findall(r"\s*\S+", turn.text) if item["type"] == "message" else ():
                yield named("output_text.delta", delta=word, **at), count(word)
            yield named("output_item.done", item=item, output_index=index), 0
        yield named(response["status"], response=response), turn.said if turn.call else 0


class Gemini(Provider):
    """Google's compatible endpoint, from the Agents SDK's and LiteLLM's adapters."""

    provider, name = "google", "gemini-3-pro-preview"
    fields = CHAT_FIELDS - {"frequency_penalty", "logprobs", "top_logprobs", "seed"} | {"extra_body"}
    call_fields = Provider.call_fields | {"extra_content"}

    def failure(self, refusal):
        return Fail(400, [{"error": {"code": 400, "message": refusal.message, "status": "INVALID_ARGUMENT"}}])

    def unknown(self, name):
        return Refusal(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')

    def check(self, body):
        for _, call, secret in self.made_calls(body):
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            if not signature:
                raise Refusal("Function call is missing a thought_signature in functionCall parts.")
            if signature != (secret or "skip_thought_signature_validator"):
                raise Refusal("Corrupted thought signature.")

    def call_state(self, turn):
        return {"extra_content": {"google": {"thought_signature": turn.secret}}}

    def call_pieces(self, turn):
        yield turn.call | self.call_state(turn) | {"index": 0}

    def usage(self, turn):
        total = turn.read + turn.said + turn.thought  # the only place where the thinking shows
        usage = {"prompt_tokens": turn.read, "completion_tokens": turn.said, "total_tokens": total}
        return usage | {"prompt_tokens_details": {"cached_tokens": turn.cached}}


class DeepSeek(Provider):
    """In thinking mode, from LiteLLM's adapter."""

    provider, name = "deepseek", "deepseek-v3.2"
    fields = CHAT_FIELDS - {"max_completion_tokens"} | {"thinking"}
    message_fields = MESSAGE_FIELDS | {"reasoning_content"}

    def check(self, body):
        if any(message["role"] == "developer" for message in body["messages"]):
            raise Refusal("Failed to deserialize the JSON body: messages[0].role: unknown variant `developer`")
        for message, _, secret in self.made_calls(body):
            given = message.get("reasoning_content")
            if not given or (secret and given != f"{THOUGHT} {secret}"):
                raise Refusal("The `reasoning_content` in the thinking mode must be passed back to the API.")

    def state(self, turn):
        return {"reasoning_content": f"{THOUGHT} {turn.secret}"}

    def state_deltas(self, turn):
        words = re.findall(r"\s*\S+", f"{THOUGHT} {turn.secret}")
        return [{"content": None, "reasoning_content": word} for word in words]

    def usage(self, turn):
        usage = super().usage(turn)
        del usage["prompt_tokens_details"]
        return usage | {"prompt_cache_hit_tokens": turn.cached, "prompt_cache_miss_tokens": turn.read - turn.cached}


class XAI(Provider):
    """From LiteLLM's adapter: the thinking is reported beside the completion, not inside it."""

    provider, name = "x-ai", "grok-4-0709"

    def failure(self, refusal):
        return Fail(400, {"code": "Client specified an invalid argument", "error": refusal.message})

    def check(self, body):
        for name in body.keys() & {"presence_penalty", "frequency_penalty", "stop", "reasoning_effort"}:
            camel = re.sub(r"_(.)", lambda letter: letter[1].upper(), name)
            raise Refusal(f"Model {self.name} does not support parameter {camel}.")

    def call_pieces(self, turn):
        yield turn.call | {"index": 0}

    def usage(self, turn):
        return super().usage(turn) | {"completion_tokens": turn.said}


class OpenRouter(Provider):
    """In front of Claude, from LiteLLM's adapter. It reports its own cost, and failures inside a 200."""

    provider, name = "openrouter", "anthropic/claude-sonnet-4.5"
    fields = CHAT_FIELDS | {"provider", "reasoning", "usage"}
    message_fields = MESSAGE_FIELDS | {"reasoning", "reasoning_details"}
    charges_for_cache_writes = True

    def failure(self, refusal):
        raw = json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": refusal.message}})
        error = {"code": refusal.status, "message": "Provider returned error", "metadata": {"raw": raw}}
        return Fail(200, {"error": error})

    def check(self, body):
        for message, _, secret in self.made_calls(body):
            if message.get("reasoning_details") != (secret and self.details(THOUGHT, secret)):
                raise Refusal("Invalid `signature` in `thinking` block")

    def details(self, text, secret=None):
        block = {"type": "reasoning.text", "text": text, "format": "anthropic-claude-v1", "index": 0}
        return [block | {"signature": secret} if secret else block]

    def state(self, turn):
        return {"reasoning": THOUGHT, "reasoning_details": self.details(THOUGHT, turn.secret)}

    def state_deltas(self, turn):
        words = re.findall(r"\s*\S+", THOUGHT)
        deltas = [{"content": "", "reasoning": word, "reasoning_details": self.details(word)} for word in words]
        return [*deltas, {"content": "", "reasoning": None, "reasoning_details": self.details("", turn.secret)}]

    def events(self, turn, wants_usage):
        yield b": OPENROUTER PROCESSING\n\n", 0
        yield from super().events(turn, True)

    def cost(self, turn, said):
        return super().cost(turn, said) * 1.07  # it chose a dearer host, which no table can know

    def usage(self, turn):
        cost = self.cost(turn, turn.said)
        usage = super().usage(turn) | {
            "cost": cost,
            "is_byok": False,
            "cost_details": {"upstream_inference_cost": cost},
        }
        usage["prompt_tokens_details"]["cache_write_tokens"] = turn.stored
        return usage


PROVIDERS = (OpenAI, Gemini, DeepSeek, XAI, OpenRouter)
