"""One request's state, with all that its work draws on."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kenroute.cascades.costs import price, priced
from kenroute.cascades.needs import Spent
from kenroute.cascades.spending.account import Account, Reservation
from kenroute.cascades.spending.budget import Budget
from kenroute.concurrency import in_thread
from kenroute.measures.case import Case, Spend
from kenroute.measures.workbench import Workbench

T = TypeVar("T")
# The rows of a batch run as separate tasks. They share this table of the work that they are gathering for.
Batch = dict[Hashable, tuple[list["Ticket"], asyncio.Task[Sequence[Any]]]]


@dataclass(eq=False, kw_only=True)
class Ticket(Case):
    bench: Workbench
    account: Account = field(default_factory=lambda: Account(Budget()))
    batch: Batch = field(default_factory=dict)
    reserved: list[Reservation] = field(default_factory=list)  # for the signals that are being read
    paid: set[str] = field(default_factory=set)  # units of work

    def reserve(self, spend: Spend) -> None:
        self.reserved.append(self.account.reserve(price(self.bench.policy, spend, self.bench)))

    def pay(self, work: Mapping[str, Spend], reserved: list[Reservation] | None = None) -> Spent:
        """Price finished work and settle for it. Each unit is paid for once, however many steps rest on it."""
        spent = priced(self.bench.policy, {unit: (spend,) for unit, spend in work.items()}, self.bench)
        self.account.settle(sum(spent[unit][0].cost for unit in spent if unit not in self.paid), reserved)
        self.paid.update(spent)
        return spent

    async def together(self, work: Callable[[Any, Sequence["Ticket"]], Sequence[T]], subject: Hashable) -> T:
        """Its entry of `work(subject, tickets)`, run on a thread for all that ask in one turn of the event loop."""
        name = work, subject, id(self.bench.policy)

        async def run() -> Sequence[T]:
            tickets, _ = self.batch.pop(name)
            return await in_thread(work, subject, tickets)

        if name not in self.batch:
            self.batch[name] = [], asyncio.create_task(run())
        tickets, task = self.batch[name]
        index = len(tickets)
        tickets.append(self)
        await asyncio.sleep(0)  # the group is now complete
        with self.call.clock.slowed(1 / len(tickets)):  # each row is charged its share of the time
            return (await asyncio.shield(task))[index]
