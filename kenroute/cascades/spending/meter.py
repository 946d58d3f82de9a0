"""Between a back end, which counts tokens, and a request's account, which counts money."""

from dataclasses import replace

from kenroute.calls import Call
from kenroute.cascades.costs import price, unpriced
from kenroute.cascades.spending.account import Account, Want
from kenroute.errors import BudgetError
from kenroute.measures.case import Spend
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Bound, Prompt
from kenroute.records import Usage

_ENOUGH_TOKENS = 16_384  # a call waits for other calls' reservations rather than take a lower limit than this


class Meter:
    """Books what one model reports while it answers.

    `shares_request` says that other calls of the same request will be under way too, and need room under its cap.
    """

    def __init__(
        self, bench: Workbench, model: str, account: Account, call: Call, shares_request: bool = False
    ) -> None:
        self._bench, self._model, self._account, self._call = bench, model, account, call
        self._shares_request = shares_request
        self.reserved: list[float] = []  # to be given back by whoever made the meter, if no bill comes
        self._bounds: list[float] = []  # only `settle` gives these back
        self.settled: list[Spend] = []  # one for each attempt that was billed
        self.has_lowered = False  # the latest attempt's token limit
        self.took_all_room = False  # that its request's cap had

    def attach(self, prompt: Prompt) -> Prompt:
        spec = self._bench.policy.models[self._model]
        cap = self._account.cap
        if cap and (spec.in_process or not self._price(Usage(1, 1))):
            cap = None
        return replace(prompt, reserve=self.reserve, settle=self.settle, cap=cap, price=spec.price)

    async def reserve(self, worst: Usage) -> int | None:
        """For a Bound, returns the token limit that the caps allow."""
        most = self._price(worst)
        if not most and self._account.cap and (unknown := unpriced(self._bench.policy, self._model)):
            raise BudgetError(f"no spend cap can hold while {unknown[0]}")
        if not isinstance(worst, Bound):
            self.reserved.append(await self._account.reserve_in_turn(most, self._call))
            return None

        base = self._price(worst.base)
        per_token = (most - base) / worst.limit
        least, usual = base + worst.least * per_token, base + worst.usual * per_token
        enough = base + min(worst.limit, max(_ENOUGH_TOKENS, worst.usual)) * per_token
        room = self._account.room / 2 if self._shares_request else self._account.room
        # Other requests' long answers are no reason to refuse one that its own cap has room for.
        want = Want(max(least, min(usual, room)), enough, most).within(room)
        granted = await self._account.reserve_in_turn(want, self._call)
        self._bounds.append(granted)
        limit = max(int((granted - base) / per_token + 1e-6), worst.least) if per_token else worst.limit
        self.has_lowered = limit < worst.limit
        self.took_all_room = granted >= room
        return limit

    def settle(self, used: Usage) -> None:
        if used != Usage():
            self.settled.append(Spend(self._model, used))
        self._account.settle_all(self._bounds or self.reserved, self._price(used))

    def _price(self, usage: Usage) -> float:
        return price(self._bench.policy, Spend(self._model, usage), self._bench.count_parameters)
