"""One attempt, between its reservation and its settlement.

Under a cap there is one rule: reserve a true upper bound, and give back only what the provider's own usage shows was
not billed. So a token limit is always sent, and a reply that nobody waits for is still read to its end.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from kenroute.concurrency import in_thread
from kenroute.messages.conversation import marks_an_hour
from kenroute.models.backend import Ceiling, Generation
from kenroute.models.prices import Price
from kenroute.models.remote.billing.bounds import most_input
from kenroute.models.remote.billing.tariff import Extras, full_cost
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.tokens import MEDIA_TOKENS, TEMPLATE_TOKENS, other_fields, size_of
from kenroute.records import Json, Usage

_OUR_LIMIT = 32_768  # under a cap, where nobody set one
_LEAST_LIMIT = 256  # a cap lowers no limit below this
_UNKNOWN_CONTEXT = 2**20
_THINKING_APART = 8192  # xAI's limit leaves the thinking out, so this much more is reserved
_MOST_MARKUP = 4  # a reported cost past this many times ours holds a flat fee, which a longer prompt does not raise
_STOPPED_MARGIN = 1.4  # a model writes on until it sees that its stream is closed
unheeded: set[asyncio.Task[Generation]] = set()  # the loop holds its tasks only weakly


class BillingTerms(NamedTuple):
    """What one model's bills rest on."""

    name: str
    url: str | None
    fields: Json  # that its every request carries
    context: int = 0  # in tokens, if the policy gives it
    thinking: int = 0  # tokens that are added to each limit
    limit: int = 0  # its own, where a prompt has none


class Bill:
    """`ceiling` is the highest token limit that the server is thought to take."""

    reading_on: asyncio.Task[Generation] | None = None  # after its caller has left

    def __init__(self, reply: Reply, terms: BillingTerms, ceiling: int) -> None:
        self._reply = reply
        self._prompt = reply.prompt
        self._habits = reply.habits
        self._terms = terms
        self._ceiling = ceiling
        self._surplus = reply.habits.surplus[reply.size.media > 0]

    async def around(self, send: Callable[[], Awaitable[None]]) -> Generation:
        """`send` makes the call and fills the reply, whose token limit a cap may have lowered by then."""
        reply = self._reply
        if self._prompt.cap:
            worst = await self._reserve_bound()
        else:
            read = reply.size.bytes + TEMPLATE_TOKENS + reply.size.media * MEDIA_TOKENS
            worst = Usage(read, self._habits.most_output(reply.limit))
            await self._prompt.reserve(worst)

        async def exchange() -> Generation:
            reply.sent = time.monotonic()
            try:
                await send()
                answer = reply.generation()
            finally:
                self._price()
                self._prompt.settle(self._used(worst))
            return replace(answer, usage=reply.usage or answer.usage)

        if self._prompt.cap != "period":  # no later request needs what reading on would give back
            return await exchange()
        task = asyncio.create_task(exchange())
        unheeded.add(task)
        task.add_done_callback(_forget)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            reply.abandon()
            self.reading_on = task
            raise

    async def _reserve_bound(self) -> Usage:
        """Gives the reply the token limit that was granted."""
        reply, terms, habits = self._reply, self._terms, self._habits
        context = max(habits.listing.context or 0, terms.context) or _UNKNOWN_CONTEXT
        measuring = partial(most_input, self._prompt, self._fields, terms.name, context)
        self._input = await in_thread(measuring) if reply.size.media else measuring()  # a PDF takes time to open

        limit = reply.limit or max(_OUR_LIMIT, habits.longest.doubled)
        if terms.context and not reply.limit:
            limit = min(limit, max(terms.context - reply.size.tokens, 1))
        limit = min(limit, self._ceiling)
        least = min(limit, _LEAST_LIMIT + terms.thinking)
        while True:
            usual = min(limit, max(least, round(habits.output_tokens)))
            replies, base, worst = habits.replies, self._bound(0), self._bound(limit)
            bound = Ceiling(**vars(worst), base=base, limit=limit, least=least, usual=usual)
            granted = min(await self._prompt.reserve(bound) or limit, limit)
            if granted == limit and habits.replies == replies:
                break
            worst = self._bound(granted)
            # Replies that came during the wait may have shown that the call needs more.
            is_short = granted < limit and habits.output_tokens > 1.1 * max(granted, usual)
            if not is_short and _size(self._bound(0)) <= 1.01 * _size(base):
                break
            self._prompt.settle(Usage())
        reply.limit_is_ours |= granted != reply.limit
        reply.limit = granted
        return worst

    def _bound(self, limit: int) -> Usage:
        """At the dearest rates that the request can meet."""
        habits, fields = self._habits, self._fields
        read = self._input.tokens + max(habits.surplus[False].doubled, self._surplus.doubled)
        written = limit + max(habits.overrun.doubled, _THINKING_APART if habits.listing.seller == "x-ai" else 0)
        written += size_of(str(fields.get("prediction", "")))  # billed as output where it is wrong
        tier = fields.get("service_tier")
        extras = Extras(
            tier=tier if tier in ("priority", "fast") else None,  # a flex call may be served at the plain rate
            audio_read=self._input.audio_tokens,
            audio_written=written if "audio" in fields else 0,
            searches=self._input.searches,
        )
        cost = max(self._cost(Usage(read, written, cache_write_tokens=stored), extras) for stored in (0, read))
        return Usage(read, written, reported_cost=cost * max(habits.markup.value, 1) + habits.fee.value or None)

    def _price(self) -> None:
        """Give the provider's usage its cost, where the plain rates would not."""
        usage, extras = self._reply.usage, self._reply.extras
        is_special = usage and (usage.reported_cost or usage.cache_write_tokens or extras != Extras())
        if not (usage and is_special and self._rates):
            return
        cost = self._cost(usage, extras)
        if usage.reported_cost is None and cost != self._rates.of(usage):
            self._reply.usage = replace(usage, reported_cost=cost)
        elif usage.reported_cost and cost:
            markup = min(usage.reported_cost / cost, _MOST_MARKUP)
            self._habits.markup.note(markup)
            self._habits.fee.note(usage.reported_cost - markup * cost)

    def _used(self, worst: Usage) -> Usage:
        reply, usage = self._reply, self._reply.usage
        if reply.free:
            return usage or Usage()
        if self._prompt.cap:
            # A running total says nothing of what a broken stream went on to use.
            if not usage or reply.finish in (None, "stopped") or (reply.has_output and not usage.output_tokens):
                return worst
            self._surplus.note(usage.input_tokens - self._input.tokens)
        if usage:
            return usage
        if reply.finish:
            return reply.estimate()
        if not reply.streamed:  # a closed stream stops the model; a whole reply may be written to its end for nobody
            return worst
        usage = reply.estimate()
        most = max(worst.output_tokens, usage.output_tokens)
        return replace(usage, output_tokens=min(round(usage.output_tokens * _STOPPED_MARGIN), most))

    def _cost(self, usage: Usage, extras: Extras) -> float:
        if not self._rates:
            return 0.0
        extras.caches_for_an_hour = usage.cache_write_tokens > 0 and self._caches_for_an_hour
        return full_cost(self._habits.listing, self._rates, usage, extras)

    @cached_property
    def _rates(self) -> Price | None:
        return self._prompt.price or self._habits.listing.price()

    @cached_property
    def _fields(self) -> Json:
        """All that is sent beside the messages and may be billed."""
        settings = self._prompt.settings
        fields = {**self._terms.fields, **other_fields(self._prompt)}
        fields["tools"] = [*(fields.get("tools") or ()), *settings.tools]
        fields["response_format"] = settings.response_format or fields.get("response_format")
        return {name: value for name, value in fields.items() if value not in (None, [])}

    @cached_property
    def _caches_for_an_hour(self) -> bool:
        return marks_an_hour(self._prompt.messages, self._fields)


def _size(usage: Usage) -> float:
    """In dollars, or in tokens where the cap is not on dollars."""
    return usage.reported_cost or usage.input_tokens + usage.output_tokens


def _forget(task: asyncio.Task[Generation]) -> None:
    unheeded.discard(task)
    if not task.cancelled():
        task.exception()  # it is settled, and nobody may be left to hear of its failure
