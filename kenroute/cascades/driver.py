"""Drives the route loop over recorded rows, grouping equal needs into one call to the supplier."""

from collections.abc import Sequence
from typing import Any, TypeVar

from kenroute.cascades.checkpoint import stopped
from kenroute.cascades.needs import Admit, Answer, Consult, Finish, Need, Supplier
from kenroute.cascades.plan import Plan
from kenroute.cascades.walk import Walk

Row = TypeVar("Row")


def drive(plan: Plan, supplier: Supplier[Row], rows: Sequence[Row], *, decide_only: bool = False) -> list[Walk]:
    walks = [Walk(plan) for _ in rows]
    loops = [walk.go(decide_only=decide_only) for walk in walks]
    waiting: dict[tuple[int, Need], list[int]] = {}

    def advance(index: int, reply: Any) -> None:
        try:
            need = loops[index].send(reply)
        except StopIteration:
            return
        waiting.setdefault((len(walks[index].steps), need), []).append(index)

    for index in range(len(rows)):
        advance(index, None)
    while waiting:
        # The earliest route first, and answers last, so that each model sees its rows in one batch.
        turn = min(waiting, key=lambda turn: (turn[0], isinstance(turn[1], Answer | Consult)))
        need, indices = turn[1], waiting.pop(turn)
        group = [rows[index] for index in indices]
        replies: Sequence[Any]
        if isinstance(need, Admit):
            replies = supplier.admit(need.route, group)
        elif isinstance(need, Answer):
            replies = supplier.answer(need.route, group)
        elif isinstance(need, Consult):
            replies = list(zip(*(supplier.answer(route, group) for route in need.routes), strict=True))
        elif isinstance(need, Finish):
            replies = [d if need.keep else stopped(d, need.route) for d in supplier.answer(need.route, group)]
        else:
            replies = supplier.read(need.keys, group)
        for index, reply in zip(indices, replies, strict=True):
            advance(index, reply)
    return walks
