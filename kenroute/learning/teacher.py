"""Puts a sampled request to the baseline as well, as an audit does, and has the two answers judged."""

from collections.abc import Callable
from functools import partial

from kenroute.cascades.spending.budget import Budget
from kenroute.errors import KenrouteError
from kenroute.learning.course import Course
from kenroute.messages.queries import Settings, parse_query
from kenroute.records import Cost, Json, Result, ToolCall
from kenroute.router.operations.comparisons import Comparison
from kenroute.router.router import Router

Compared = Callable[[Comparison | KenrouteError], None]


class Teacher:
    def __init__(self, course: Course, budget: Budget) -> None:
        self._router = Router(course.teaching(), _budget=lambda _: budget)
        self.policy = self._router.policy

    def compare(self, line: Json, report: Compared) -> None:
        """In the background. A tool that either answer calls is never run."""
        settings = {name: line[name] for name in Settings.__dataclass_fields__ if name in line}
        try:
            query = parse_query(line["messages"], line.get("documents"), **settings)
        except KenrouteError as error:
            report(error)
            return
        operator = self._router._operator
        operator.background.start(partial(operator.comparer.compare, query, _served(line)), report)

    def close(self, patience: float) -> None:
        self._router.close(patience)


def _served(line: Json) -> Result:
    """As much of it as a comparison reads."""
    return Result(
        action=line["action"],
        route=line["route"],
        signals={},
        steps=(),
        warnings=(),
        cost=Cost(0.0, "usd", 0.0),
        answer=line["reply"],
        caveat=line.get("caveat", ""),
        verified=line["verified"],
        tool_calls=tuple(ToolCall("", call["name"], call["arguments"]) for call in line.get("reply_calls", ())),
    )
