"""The attempts at one prompt, and what follows a failed one. It is the same for every model in another process."""

import asyncio
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from kenroute.errors import KenrouteError, RemoteError, TooLong
from kenroute.models.backend import Backend, Generation, Prompt
from kenroute.models.remote.billing.bill import Bill, BillingTerms
from kenroute.models.remote.failures import RateLimited, StatusError, TimedOut, Unreachable
from kenroute.models.remote.habits import Habits
from kenroute.models.remote.lessons import Learned, Lessons
from kenroute.models.remote.pacing import LONGEST_WAIT, MOST_LIMITS, CoolDown, Pace, backoff
from kenroute.models.remote.quirks import quirks_of
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.state import MARK, Conversation
from kenroute.models.remote.tokens import measure

_MOST_CHANGES = 12  # to one request; a server names one refused field at a time
_SMALLEST_CEILING = 1024
_LIMIT_TOO_HIGH = re.compile(
    r"(?=.*max\w*[_ ]?tokens).*(too (large|big|high)|at most|exceed|less than|greater than|maximum|range|between|[<>])",
    re.S,
)


class AttemptingBackend(Backend):
    """A subclass says how one attempt is sent. `maker` tells this model's state from that of others."""

    retries_itself = False  # its client does, except under a cap, and it is never taken for dead

    def __init__(
        self, terms: BillingTerms, maker: str, label: str, retries: int, concurrency: int, cooldown: float
    ) -> None:
        self.name = terms.name
        self._terms = terms
        self._maker = maker
        self._cooldown = cooldown
        self._cool_down = CoolDown(label, 0 if self.retries_itself else cooldown)
        self._retries = retries
        self._concurrency = concurrency
        self._habits = Habits(terms.name, terms.url)
        self._learned = Learned()
        self._paces: dict[object, Pace] = {}

    async def _send(self, reply: Reply, lessons: Lessons) -> None:
        """Make the call for `reply.prompt`, with `reply.limit` as its token limit, and read what comes into `reply`."""
        raise NotImplementedError

    def _learn(self, refusal: StatusError, reply: Reply, lessons: Lessons) -> bool:
        """Add to the lessons. True if the next attempt will differ."""
        raise NotImplementedError

    def _limit(self, prompt: Prompt, wanted: int, lessons: Lessons) -> int:
        """Brought within what the model takes. 0 stands for none."""
        room = self._terms.context - measure(prompt).tokens if wanted and self._terms.context else wanted
        return min(wanted, max(room, 1), lessons.ceiling)

    async def answer(self, prompt: Prompt) -> Generation:
        if refusal := self.refusal(prompt):
            raise refusal
        self.load()
        self._cool_down.check(prompt)
        conversation = Conversation(prompt, self._maker)
        lessons = self._learned.lessons_for(prompt)
        lessons.ceiling = min(lessons.ceiling, quirks_of(self.name).most_output or lessons.ceiling)
        is_retried_there = self.retries_itself and not prompt.cap
        pace = self._pace(0 if is_retried_there else self._retries)
        # A caller who has waited through the client's own retries takes the next route. A batch slows down.
        is_paced = prompt.call.in_batch or not is_retried_there
        chosen = prompt.settings.max_tokens
        wanted = chosen + self._terms.thinking if chosen else self._terms.limit
        ticket = next(pace.tickets)
        retries = limits = 0
        while True:
            async with pace.turn(prompt.call, ticket) if is_paced else nullcontext():
                if not retries:
                    self._cool_down.check(prompt)  # again: the model may have died while this row queued
                limit = self._limit(prompt, wanted, lessons)
                reply = Reply(conversation.addressed, self.name, self._habits, limit, {MARK: self._maker})
                reply.limit_is_ours = limit != wanted
                bill = Bill(reply, self._terms, lessons.ceiling)
                try:
                    answer = await bill.around(partial(self._send, reply, lessons))
                    pace.succeeded(reply.sent)
                    break
                except asyncio.CancelledError:
                    if bill.reading_on:
                        pace.hold(bill.reading_on)
                    if reply.has_stalled:
                        self._cool_down.failed(prompt, TimedOut("no reply before the request's deadline"))
                    raise
                except RateLimited as error:
                    pace.limited(error, reply.sent)
                    limits += 1
                    if reply.released or limits > MOST_LIMITS or not pace.can_wait(prompt.call):
                        raise
                    if limits > 2:  # the prompt itself may be the cause, so the others go first
                        ticket = next(pace.tickets)
                    continue
                except KenrouteError as error:
                    if self._changed(error, reply, lessons, conversation):
                        continue
                    if not (isinstance(error, RemoteError) and error.retryable):
                        raise
                    pause = backoff(retries) if error.retry_after is None else error.retry_after
                    is_late = pause > min(LONGEST_WAIT[prompt.call.in_batch], prompt.call.remaining())
                    if reply.released or retries == pace.retries or is_late:
                        is_down = isinstance(error, Unreachable) and reply.free  # no prompt's fault
                        unwaited = error.retry_after if is_late else None
                        self._cool_down.failed(prompt, error, was_sent=not is_down, asked_to_wait=unwaited or 0)
                        raise
            await asyncio.sleep(pause)
            retries += 1

        self._cool_down.succeeded()
        self._learned.helped(prompt, lessons)
        for name, value in lessons.unheeded(prompt).items():
            warning = f"{self.name} refuses a {name} of {str(value).removesuffix('.0')}, so it was left out"
            answer = replace(answer, warnings=(*answer.warnings, warning))
        return conversation.marked(answer)

    def _pace(self, retries: int) -> Pace:
        key = asyncio.get_running_loop(), retries  # a fork starts a new loop
        if key not in self._paces:
            self._paces[key] = Pace(self._concurrency, self._cooldown, retries)
        return self._paces[key]

    def _changed(self, error: KenrouteError, reply: Reply, lessons: Lessons, conversation: Conversation) -> bool:
        """Whether the failure was a refusal, which costs nothing, and has shown what to send instead."""
        if not reply.free or lessons.changes == _MOST_CHANGES:
            return False
        can_lower, said = reply.limit > _SMALLEST_CEILING and not error.retryable, getattr(error, "said", "")
        is_overflow = isinstance(error, TooLong)
        if can_lower and ((is_overflow and reply.limit_is_ours) or _LIMIT_TOO_HIGH.match(said or str(error).lower())):
            named = [int(number) for number in re.findall(r"\b\d{4,7}\b", said.replace(",", ""))]
            halved = 2 ** ((reply.limit - 1).bit_length() - 1)
            lessons.ceiling = max((n for n in named if _SMALLEST_CEILING <= n < reply.limit), default=halved)
            lessons.is_doubtful |= is_overflow  # a shorter prompt leaves more room
        elif not isinstance(error, StatusError) or not (
            self._learn(error, reply, lessons) or conversation.drops_unknown_state(error)
        ):
            return False
        lessons.note(error)
        return True
