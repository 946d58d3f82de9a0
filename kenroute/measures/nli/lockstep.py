"""Running one generator per row, so that the rows' requests to a model go in one batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from kenroute.errors import KenrouteError
from kenroute.signals.encoders import Inquiry

T = TypeVar("T")
Serve = Callable[[list[Any]], Sequence[Any]]  # one reply or error for each request


def in_lockstep(tasks: Sequence[Inquiry[T]], servers: Mapping[type, Serve]) -> list[T | KenrouteError]:
    """Earlier `servers` go first, so that rows gather at the last. A row that fails spares the others."""
    outcomes: dict[int, T | KenrouteError] = {}
    waiting: dict[int, Any] = {}

    def advance(number: int, reply: Any) -> None:
        waiting.pop(number, None)
        try:
            task = tasks[number]
            waiting[number] = task.throw(reply) if isinstance(reply, KenrouteError) else task.send(reply)
        except StopIteration as stop:
            outcomes[number] = stop.value
        except KenrouteError as error:
            outcomes[number] = error

    for number in range(len(tasks)):
        advance(number, None)
    while waiting:
        kind = next(kind for kind in servers if any(isinstance(request, kind) for request in waiting.values()))
        numbers = [number for number, request in waiting.items() if isinstance(request, kind)]
        for number, reply in zip(numbers, servers[kind]([waiting[number] for number in numbers]), strict=True):
            advance(number, reply)
    return [outcomes[number] for number in range(len(tasks))]
