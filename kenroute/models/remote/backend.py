"""A model behind a URL: slots, retries and cooling down."""

import asyncio
import json
import random
import time
from contextlib import aclosing

from kenroute.errors import InputError, KenrouteError, TierError, TooLong, Unsupported
from kenroute.models.backend import Backend, Generation, Prompt
from kenroute.models.remote import completions
from kenroute.models.remote.failures import CoolDown, complaint, scrub
from kenroute.models.remote.reply import Reply
from kenroute.models.remote.spec import RemoteSpec
from kenroute.models.remote.tokens import estimate_input
from kenroute.models.remote.transport import Transport

LONGEST_WAIT = 30  # seconds; rather than wait out a longer Retry-After, the request takes its next route


class RemoteBackend(Backend):
    def __init__(self, spec: RemoteSpec) -> None:
        self.spec, self.name = spec, spec.name
        self._transport = Transport(spec)
        self._label = self._transport.label
        self._cool_down = CoolDown(self._label, spec.cooldown_seconds)
        self._slots: dict[object, asyncio.Semaphore] = {}  # by loop, since a fork starts a new one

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
                    f"{spec.context_tokens:,}; shorten it or add a tier with a larger context"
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
        self._cool_down.check()
        call, retries = prompt.call, 0
        slots = self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.spec.concurrency))
        while True:
            with call.queued():
                await slots.acquire()
            reply = Reply(prompt, self.name)
            try:
                if not retries:
                    self._cool_down.check()  # again: the model may have died while this row queued
                try:
                    generation = await self._attempt(reply)
                except TierError as error:
                    if not error.retryable:
                        raise
                    backoff = min(0.25 * 2**retries, 8) * random.uniform(0.5, 1)
                    pause = backoff if error.retry_after is None else error.retry_after
                    if reply.released or retries == self.spec.retries or pause > min(LONGEST_WAIT, call.remaining()):
                        self._cool_down.failed(str(error), error.retry_after or 0)
                        raise
                else:
                    self._cool_down.succeeded()
                    return generation
            finally:
                slots.release()
            await asyncio.sleep(pause)
            retries += 1

    async def _attempt(self, reply: Reply) -> Generation:
        prompt = reply.prompt
        try:
            body = json.dumps(completions.request(self.spec, prompt, reply.streamed), allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"the request is not valid JSON ({error}); check its tools and content parts") from None
        started, whole = time.monotonic(), False
        try:
            async with reply.billed(), aclosing(self._transport.post(completions.PATH, body, reply)) as events:
                async for data, whole in events:
                    self._read(reply, data, whole)
                    if await reply.stopped():
                        break
                if not (whole or reply.finish):
                    problem = f"{self._label} ended its stream before the answer was whole; try again"
                    raise TierError(problem, retryable=True)
                return reply.generation()
        except asyncio.CancelledError:
            # Silence up to the request's deadline is a stall, unless the call only had a moment left.
            if not reply.heard and prompt.call.remaining() <= 0.01 and time.monotonic() - started > 0.1:
                self._cool_down.failed("no reply before the request's deadline")
            raise

    def _read(self, reply: Reply, data: bytes, whole: bool) -> None:
        try:
            body = json.loads(data)
            if not body.get("error") and body.get("object") != "error":
                return completions.read(reply, body, whole)
            problem = f"reported an error ({scrub(complaint(body), self._transport.key())}); try later"
        except KenrouteError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            quotation = scrub(data[:2000].decode(errors="replace"), self._transport.key())
            problem = f"sent something that is not a chat completion ({quotation}); check the url or try again"
        raise TierError(f"{self._label} {problem}", retryable=True)
