"""One attempt, between its reservation and its bill.

Under a cap there is one rule: reserve a true upper bound, and give back only what the provider's own usage shows was
not billed. So a token limit is always sent, and a reply that nobody waits for is still read to its end.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from kenroute.concurrency import in_thread
from kenroute.errors import KenrouteError, TooLong
from kenroute.models.backend import Bound, Generation, Prompt
from kenroute.models.prices import listed_context, provider_of
from kenroute.models.remote.billing.bounds import Input, most_input
from kenroute.models.remote.billing.tariff import Extras, Tariff
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.tokens import Habits, estimate_input, has_media
from kenroute.records import Usage

Send = Callable[[Reply], Awaitable[Generation]]

_OUR_LIMIT = 32_768  # under a cap, where nobody set one
_SMALLEST_CEILING = 1024
_LEAST_LIMIT = 256  # a cap lowers no limit below this
_LONG_PROMPT = 20_000  # tokens; a longer one is measured off the event loop
_UNKNOWN_CONTEXT = 2**20
_THINKING_APART = 8192  # xAI's limit leaves the thinking out, so this much more is reserved
_LIMIT_TOO_HIGH = re.compile(
    r"(?=.*max\w*[_ ]?tokens).*(too (large|big|high)|at most|exceed|less than|greater than|maximum|range|between|[<>])",
    re.S,
)
_unheeded: set[asyncio.Task[Generation]] = set()  # the loop holds its tasks only weakly


class Billing:
    """Of one model. `fields` holds what its every request carries, and `thinking` what is added to each limit."""

    def __init__(
        self,
        name: str,
        url: str | None,
        fields: Mapping[str, Any],
        context: int | None = None,
        thinking: int = 0,
    ) -> None:
        self._name, self._url, self._fields = name, url, fields
        self._context, self._thinking = context, thinking
        self.habits = Habits(seller=provider_of(name, url))
        self._ceiling: int | None = None  # the highest limit that its server takes, once it has refused one of ours

    def reply_to(self, prompt: Prompt, own_limit: int | None = None) -> Reply:
        """`own_limit` is a LangChain model's, which holds where the prompt has none."""
        reply = Reply(prompt, self._name, self.habits)
        reply.own_limit = own_limit
        if not prompt.cap:
            return reply
        if limit := prompt.settings.max_tokens or own_limit:
            reply.limit_to(limit, is_ours=reply.limit_is_ours)
            return reply
        limit = self._ceiling or max(_OUR_LIMIT, self.habits.long_answer)
        if self._context:
            limit = min(limit, max(self._context - estimate_input(prompt), 1))
        reply.limit_to(limit, is_ours=True)
        return reply

    async def attempt(self, reply: Reply, send: Send) -> Generation:
        """`send` makes the call for `reply.prompt`, whose token limit may have been lowered by then."""
        if not reply.prompt.cap:
            return await self._uncapped(reply, send)
        fields = self._fields_of(reply.prompt)
        context = max(listed_context(self._name, self._url) or 0, self._context or 0) or _UNKNOWN_CONTEXT
        if has_media(reply.prompt) or estimate_input(reply.prompt) > _LONG_PROMPT:
            read = await in_thread(most_input, reply.prompt, fields, self._name, context)
        else:
            read = most_input(reply.prompt, fields, self._name, context)

        found_ceiling = False
        while True:
            asked = reply.limit
            try:
                answer = await self._capped(reply, send, read, fields)
            except KenrouteError as error:
                # No table says how high a limit each server takes. Its refusals are free.
                is_too_high = bool(_LIMIT_TOO_HIGH.match(getattr(error, "said", ""))) and not error.retryable
                can_lower = reply.free and reply.limit_is_ours and reply.limit > _SMALLEST_CEILING
                if not (can_lower and (is_too_high or isinstance(error, TooLong))):
                    raise
                found_ceiling = is_too_high and not getattr(error, "quotes_request", False)
                reply.free = False
                reply.limit_to(2 ** ((reply.limit - 1).bit_length() - 1), is_ours=True)
            else:
                if found_ceiling:
                    self._ceiling = max(self._ceiling or 0, asked)
                return answer

    async def _uncapped(self, reply: Reply, send: Send) -> Generation:
        worst = reply.worst_case()
        await reply.prompt.reserve(worst)
        try:
            return self._priced(reply, await send(reply))
        finally:
            if reply.usage or reply.free:
                reply.prompt.settle(self._counted(reply))
            else:  # a closed stream stops the model; a whole reply may be written to its end for nobody
                reply.prompt.settle(reply.used_so_far() if reply.streamed or reply.is_whole else worst)

    async def _reserve(self, prompt: Prompt, read: Input, fields: Mapping[str, Any], limit: int) -> int | None:
        """The token limit that was granted."""
        least = min(limit, _LEAST_LIMIT + self._thinking)
        while True:
            usual = min(limit, max(least, round(self.habits.output_tokens)))
            worst, base = self._bound(prompt, read, fields, limit), self._bound(prompt, read, fields, 0)
            granted = await prompt.reserve(Bound(**vars(worst), base=base, limit=limit, least=least, usual=usual))
            if granted is None:
                return None
            # Replies that came during the wait may have shown that the call needs more.
            is_short = granted < limit and self.habits.output_tokens > 1.1 * max(granted, usual)
            is_dearer = _size(self._bound(prompt, read, fields, 0)) > 1.01 * _size(base)
            if not (is_short or is_dearer):
                return granted
            prompt.settle(Usage())

    async def _capped(self, reply: Reply, send: Send, read: Input, fields: Mapping[str, Any]) -> Generation:
        prompt = reply.prompt
        granted = await self._reserve(prompt, read, fields, reply.limit)
        if granted and granted < reply.limit:
            reply.limit_to(granted, is_ours=True)
        worst = self._bound(prompt, read, fields, reply.limit)

        async def exchange() -> Generation:
            try:
                return self._priced(reply, await send(reply))
            finally:
                if reply.has_final_usage or reply.free:
                    used = self._counted(reply)
                    self.habits.note_input(prompt, used.input_tokens - read.tokens)
                    prompt.settle(used)
                else:
                    prompt.settle(worst)

        if prompt.cap != "period" or granted is None:  # no later request needs what reading on would give back
            return await exchange()
        task = asyncio.create_task(exchange())
        _unheeded.add(task)
        task.add_done_callback(_forget)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            reply.abandon()
            raise

    def _bound(self, prompt: Prompt, read: Input, fields: Mapping[str, Any], limit: int) -> Usage:
        """At the dearest rates that the request can meet."""
        habits, tariff = self.habits, self._tariff(prompt)
        written = limit + max(habits.overrun, _THINKING_APART if habits.seller == "x-ai" else 0)
        written += len(str(fields.get("prediction", "")).encode(errors="replace"))  # billed as output where it is wrong
        plain = Usage(read.tokens + habits.surplus(prompt), written)
        stored = replace(plain, cache_write_tokens=plain.input_tokens)
        tier = fields.get("service_tier")
        extras = Extras(
            tier=None if tier == "flex" else tier,  # a flex call may be served at the plain rate
            audio_read=read.audio_tokens,
            audio_written=written if "audio" in fields else 0,
            searches=read.searches,
            caches_for_an_hour=_caches_for_an_hour(prompt, fields),
        )
        cost = max(tariff.cost(usage, extras) or 0.0 for usage in (plain, stored))
        return replace(plain, reported_cost=cost * habits.markup if cost else None)

    def _priced(self, reply: Reply, answer: Generation) -> Generation:
        if reply.usage is None:
            return answer
        if reply.prompt.cap and reply.usage.reported_cost:
            self.habits.note_cost(reply.usage.reported_cost, self._own_cost(reply, reply.usage))
        return replace(answer, usage=self._counted(reply))

    def _counted(self, reply: Reply) -> Usage:
        """The provider's own usage, with its cost where the plain rates would not give that."""
        usage = reply.usage
        if usage is None or usage.reported_cost is not None:
            return usage or Usage()
        if reply.extras == Extras() and not usage.cache_write_tokens:
            return usage
        cost, rates = self._own_cost(reply, usage), self._tariff(reply.prompt).rates
        return replace(usage, reported_cost=cost) if rates and cost != rates.of(usage) else usage

    def _own_cost(self, reply: Reply, usage: Usage) -> float | None:
        prompt = reply.prompt
        extras = reply.extras._replace(caches_for_an_hour=_caches_for_an_hour(prompt, self._fields_of(prompt)))
        return self._tariff(prompt).cost(usage, extras)

    def _tariff(self, prompt: Prompt) -> Tariff:
        return Tariff(self._name, self._url, prompt.price)

    def _fields_of(self, prompt: Prompt) -> dict[str, Any]:
        """All that is sent beside the messages and may be billed."""
        settings = prompt.settings
        fields = {**self._fields, **(settings.extra_body or {}), **(settings.responses_body or {})}
        fields["tools"] = [*(fields.get("tools") or ()), *settings.tools]
        fields["response_format"] = settings.response_format or fields.get("response_format")
        return {name: value for name, value in fields.items() if value not in (None, [])}


def _caches_for_an_hour(prompt: Prompt, fields: Mapping[str, Any]) -> bool:
    blocks = [fields, *fields.get("tools", ())]
    for message in prompt.messages:
        blocks += [message.extra, *message.parts]
    marks = (block.get("cache_control") for block in blocks if isinstance(block, Mapping))
    return any(isinstance(mark, Mapping) and mark.get("ttl") == "1h" for mark in marks)


def _size(usage: Usage) -> float:
    """In dollars, or in tokens where the cap is not on dollars."""
    return usage.reported_cost or usage.input_tokens + usage.output_tokens


def _forget(task: asyncio.Task[Generation]) -> None:
    _unheeded.discard(task)
    if not task.cancelled():
        task.exception()  # it is settled, and nobody may be left to hear of its failure
