"""How long work tells its caller what it is doing."""

from collections.abc import Callable, Sequence

Note = Callable[[str], None]  # takes a line for the user
OnProgress = Callable[[int, int], None]  # takes how much is done, and the total


def unheard(*told: object) -> None:
    """The default, for a caller who does not listen."""


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: Sequence[object]) -> str:
    """The first ten, and how many more there are."""
    more = f" and {len(items) - 10:,} more" if len(items) > 10 else ""
    return ", ".join(map(str, items[:10])) + more
