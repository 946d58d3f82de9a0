"""Between a back end, which counts tokens, and a request's account, which counts money."""

from dataclasses import replace

from kenroute.cascades.costs import price, unpriced
from kenroute.cascades.spending.account import Reservation
from kenroute.cascades.spending.budget import Want
from kenroute.cascades.ticket import Ticket
from kenroute.errors import BudgetError
from kenroute.measures.case import Spend
from kenroute.models.backend import Ceiling, Generation, Prompt
from kenroute.records import Usage

_ENOUGH_TOKENS = 16_384  # a call waits for other calls' reservations rather than take a lower limit than this


class Meter:
    """Books what one model reports while it answers.

    `share` is its part of the request's cap, where other calls of that request will be under way too.
    """

    def __init__(self, ticket: Ticket, model: str, share: float | None = None) -> None:
        # Not the ticket itself, which keeps its prompts: that circle would keep its cache alive.
        self._bench, self._account, self._call = ticket.bench, ticket.account, ticket.call
        self._model, self._share = model, share
        self.reserved: list[Reservation] = []  # to be given back by whoever made the meter, if no bill comes
        self._bounds: list[Reservation] = []  # only `settle` gives these back
        self.settled: list[Spend] = []  # one for each attempt that was billed
        self.has_lowered = False  # the latest attempt's token limit
        self.took_all_room = False  # that its request's cap had

    def attach(self, prompt: Prompt) -> Prompt:
        spec = self._bench.policy.models[self._model]
        cap = self._account.budget.cap
        if cap and (spec.in_process or not self._price(Usage(1, 1))):
            cap = None
        return replace(prompt, reserve=self.reserve, settle=self.settle, cap=cap, price=spec.price)

    async def ask(self, prompt: Prompt) -> Generation:
        """A whole call, paid for."""
        try:
            answer = await self._bench.backend(self._model).answer(self.attach(prompt))
            if not self.settled:
                self.settle(answer.usage)
            return answer
        finally:
            self._account.settle(0.0, self.reserved)

    async def reserve(self, worst: Usage) -> int | None:
        """For a Ceiling, returns the token limit that the caps allow."""
        most = self._price(worst)
        if not most and self._account.budget.cap and (unknown := unpriced(self._bench.policy, self._model)):
            raise BudgetError(f"no spend cap can hold while {unknown[0]}")
        if not isinstance(worst, Ceiling):
            self.reserved.append(await self._account.reserve_in_turn(Want(most, most, most), self._call))
            return None

        base = self._price(worst.base)
        per_token = (most - base) / worst.limit
        least, usual = base + worst.least * per_token, base + worst.usual * per_token
        enough = base + min(worst.limit, max(_ENOUGH_TOKENS, worst.usual)) * per_token
        room = self._account.room if self._share is None else min(self._share, self._account.room)
        # Other requests' long answers are no reason to refuse one that its own cap has room for.
        want = Want(max(least, min(usual, room)), enough, most).within(room)
        granted = await self._account.reserve_in_turn(want, self._call)
        self._bounds.append(granted)
        limit = max(int((granted.amount - base) / per_token + 1e-6), worst.least) if per_token else worst.limit
        self.has_lowered = limit < worst.limit
        self.took_all_room = granted.amount >= room
        return limit

    def settle(self, used: Usage) -> None:
        if used != Usage():
            self.settled.append(Spend(self._model, used))
        self._account.settle(self._price(used), self._bounds or self.reserved)

    def _price(self, usage: Usage) -> float:
        return price(self._bench.policy, Spend(self._model, usage), self._bench)
