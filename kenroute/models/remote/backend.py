"""A model behind a URL: attempts, and what follows a failed one."""

import asyncio
import json
import re
import time
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from kenroute.errors import InputError, KenrouteError, RemoteError, TooLong, Unsupported
from kenroute.models.backend import Backend, Generation, Prompt
from kenroute.models.remote import state
from kenroute.models.remote.adapting import Adapter
from kenroute.models.remote.billing.attempts import Billing
from kenroute.models.remote.failures import RateLimited, StatusError, TimedOut, Unreachable, scrub, status_error
from kenroute.models.remote.lessons import Learned
from kenroute.models.remote.pacing import LONGEST_WAIT, MOST_LIMITS, CoolDown, Pace, backoff
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.spec import RemoteSpec
from kenroute.models.remote.tokens import estimate_input
from kenroute.models.remote.transport import Transport
from kenroute.storage import digest

_MOST_CHANGES = 8  # to one request; a server names one refused field at a time
_ABOUT_STATE = re.compile(r"signature|encrypted|reasoning|thinking|item with id")


class RemoteBackend(Backend):
    def __init__(self, spec: RemoteSpec) -> None:
        self.spec, self.name = spec, spec.name
        self._transport, self._learned = Transport(spec), Learned()
        self._billing = Billing(spec.name, spec.url, spec.extra_body, spec.context_tokens, spec.thinking_tokens)
        self._label = self._transport.label
        self._maker = digest([spec.url, spec.name])[:8]
        self._cool_down = CoolDown(self._label, spec.cooldown_seconds)
        self._paces: dict[object, Pace] = {}  # by loop, since a fork starts a new one

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        spec, messages = self.spec, prompt.messages
        if not spec.tools and (prompt.settings.tools or any(m.tool_calls or m.role == "tool" for m in messages)):
            return Unsupported(f"{self.name} takes no tools (tools: false)")
        if not spec.images and any(message.media for message in messages):
            return Unsupported(f"{self.name} takes text only (images: false)")
        if spec.context_tokens:
            needed = estimate_input(prompt) + (prompt.settings.max_tokens or 0)
            if needed > spec.context_tokens:
                return TooLong(
                    f"the prompt and max_tokens come to about {needed:,} tokens, and {self.name} takes "
                    f"{spec.context_tokens:,}; shorten it or add a model with a larger context"
                )
        return None

    def load(self) -> None:
        """Check the key, the proxy and the certificates. Nothing is sent."""
        self._transport.key()
        _ = self._transport.options

    async def answer(self, prompt: Prompt) -> Generation:
        if refusal := self.refusal(prompt):
            raise refusal
        self.load()
        call, pace = prompt.call, self._pace()
        if limit := prompt.settings.max_tokens:
            prompt = replace(prompt, settings=replace(prompt.settings, max_tokens=limit + self.spec.thinking_tokens))
        self._cool_down.check(prompt)
        ticket, retries, limits = next(pace.tickets), 0, 0
        while True:
            pause = 0.0
            async with pace.turn(call, ticket):
                if not retries:
                    self._cool_down.check(prompt)  # again: the model may have died while this row queued
                replies: list[Reply] = []
                sent = time.monotonic()
                try:
                    generation = await self._adapted(prompt, replies)
                except asyncio.CancelledError:
                    if replies and _stalled(replies[-1]):
                        self._cool_down.failed(prompt, TimedOut("no reply before the request's deadline"))
                    raise
                except RemoteError as error:
                    if not error.retryable:
                        raise
                    if isinstance(error, RateLimited):
                        pace.limited(error, sent)
                        limits += 1
                        if replies[-1].released or limits > MOST_LIMITS or not pace.can_wait(call):
                            raise
                        if limits > 2:  # the prompt itself may be the cause, so the others go first
                            ticket = next(pace.tickets)
                        continue
                    pause = backoff(retries) if error.retry_after is None else error.retry_after
                    longest = min(LONGEST_WAIT[call.in_batch], call.remaining())
                    if replies[-1].released or retries == self.spec.retries or pause > longest:
                        is_down = isinstance(error, Unreachable) and replies[-1].free  # no prompt's fault
                        unwaited = error.retry_after if error.retry_after and pause > longest else 0
                        self._cool_down.failed(prompt, error, was_sent=not is_down, asked_to_wait=unwaited)
                        raise
                else:
                    pace.succeeded()
                    self._cool_down.succeeded()
                    return state.marked(generation, self._maker, prompt)
            await asyncio.sleep(pause)
            retries += 1

    def _pace(self) -> Pace:
        loop, spec = asyncio.get_running_loop(), self.spec
        if loop not in self._paces:
            self._paces[loop] = Pace(spec.concurrency, spec.retries, spec.cooldown_seconds)
        return self._paces[loop]

    async def _adapted(self, given: Prompt, replies: list[Reply]) -> Generation:
        """One attempt, sent again at once for as long as a refusal shows what to change. Refusals cost nothing."""
        prompt = replace(given, messages=state.addressed(given, self._maker))
        lessons = self._learned.lessons_for(given)
        adapter = Adapter(self.spec, lessons)
        while True:
            reply = self._billing.reply_to(prompt)
            replies.append(reply)
            try:
                generation = await self._billing.attempt(reply, partial(self._send, adapter))
            except StatusError as error:
                if isinstance(error, RateLimited) or not reply.free or len(replies) > _MOST_CHANGES:
                    raise
                body = self._body(adapter, reply)  # as it was sent
                adapter.learn(error, reply.prompt, body)
                is_same = self._body(adapter, reply) == body
                if is_same and not error.retryable and _is_about_state(error.said, prompt):
                    bare = state.addressed(given, self._maker, keep_unknown=False)
                    is_same, prompt = bare == prompt.messages, replace(given, messages=bare)
                if is_same:
                    raise
            else:
                self._learned.helped(given, lessons)
                return generation

    def _body(self, adapter: Adapter, reply: Reply) -> dict[str, Any]:
        try:
            return adapter.body(reply.prompt, reply.streamed)
        except (TypeError, LookupError, AttributeError) as error:
            raise InputError(f"the request has a wrong shape ({error!r}); check its tools and content parts") from None

    async def _send(self, adapter: Adapter, reply: Reply) -> Generation:
        reply.free = True  # until it goes out
        api, body = adapter.api, self._body(adapter, reply)
        try:
            encoded = json.dumps(body, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"the request is not valid JSON ({error}); check its tools and content parts") from None
        reply.free, whole, is_first = False, False, True
        async with aclosing(self._transport.post(api.PATH, encoded, reply)) as events:
            reply.sent = time.monotonic()
            async for data, whole in events:
                self._read(reply, api, data, whole, is_first)
                is_first = False
                if await reply.stopped():
                    break
            # Some servers give no finish reason, but only a whole answer is followed by its usage and the end.
            if not (whole or reply.finish or (reply.ended and (reply.usage or reply.calls))):
                problem = f"{self._label} ended its stream before the answer was whole; try again"
                raise RemoteError(problem, retryable=True)
            return reply.generation()

    def _read(self, reply: Reply, api: Any, data: bytes, whole: bool, is_first: bool) -> None:
        try:
            body = json.loads(data)
            if isinstance(body, list) and "error" in body[0]:  # Gemini
                body = body[0]
            if not (failure := api.failure(body)):
                return api.read(reply, body, whole)
            reply.count(failure.get("usage") or body.get("usage"))
        except KenrouteError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            quotation = scrub(data[:2000].decode(errors="replace"), self._transport.key())
            problem = f"sent something that is not a chat completion ({quotation}); check the url or try again"
            error: KenrouteError = RemoteError(f"{self._label} {problem}", retryable=True)
        else:
            error = status_error(self._label, 200, {}, failure, self._transport.key(), reply.prompt)
            # A stream that breaks down after its start may have thought unseen for a long time.
            broke_down = not is_first and error.retryable and not isinstance(error, RateLimited)
            reply.free = not (reply.has_output or broke_down)
        raise error


def _stalled(reply: Reply) -> bool:
    """Silence up to the request's deadline is a stall, unless the call only had a moment left."""
    has_waited = reply.sent is not None and time.monotonic() - reply.sent > 0.1
    return has_waited and not reply.heard and reply.prompt.call.remaining() <= 0.01


def _is_about_state(said: str, prompt: Prompt) -> bool:
    return bool(_ABOUT_STATE.search(said)) or any(name.lower() in said for name in state.state_fields(prompt.messages))
