"""`verify_after`: an answer waits at its first tokens while they are tested."""

import asyncio
from dataclasses import replace

from kenroute.cascades.needs import Spent
from kenroute.measures.case import Spend
from kenroute.models.backend import Generation
from kenroute.records import Usage


class Checkpoint:
    """Between a back end, which calls `watch`, and the route loop, which sets `keep`."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.reached: asyncio.Future[Generation] = loop.create_future()
        self.keep: asyncio.Future[bool] = loop.create_future()

    async def watch(self, start: Generation) -> bool:
        self.reached.set_result(start)
        return await self.keep


def rest_unit(route: str) -> str:
    """In a recording, the work after the checkpoint. A sweep pays for it only where the draft is accepted."""
    return f"rest:{route}"


def twin_name(route: str) -> str:
    """In a recording, the same route with its answer checked whole."""
    return f"{route}+whole"


def split_at_checkpoint(spent: Spent, route: str, checked_tokens: int) -> Spent:
    """Move the tokens that were written after the checkpoint into a unit of their own."""
    unit = f"answer:{route}"
    *earlier, last = spent[unit]
    usage = last.usage
    rest = max(usage.output_tokens - usage.reasoning_tokens - checked_tokens, 0)
    start, end = replace(usage, output_tokens=usage.output_tokens - rest), Usage(0, rest)
    if usage.reported_cost is not None:  # the provider's figure is for the whole call, and is counted once
        end = replace(end, reported_cost=0.0)
    return {**spent, unit: (*earlier, replace(last, usage=start)), rest_unit(route): (Spend(last.model, end),)}
