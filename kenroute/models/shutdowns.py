"""The days on which makers stop serving their models, as announced. The price table has no such dates."""

from datetime import date, timedelta

from kenroute.models.providers import family_of
from kenroute.records import Json

_LAST_DAYS = {
    "2025-10-27": "o1-mini o1-preview gpt-4-32k",
    "2026-02-17": "chatgpt-4o codex-mini",
    "2026-08-10": "gpt-5-chat gpt-5.1-chat gpt-5.1-codex gpt-5.2-chat gpt-5.3-chat",
    "2026-10-23": "gpt-3.5-turbo gpt-4 gpt-4-turbo gpt-4.1-nano o1 o3-mini o4-mini",
    "2026-11-30": "claude-sonnet-4-5",
    "2026-12-11": "gpt-5 gpt-5-mini gpt-5-nano o3",
    "2027-01-14": "gpt-4.1 gpt-4.1-mini gpt-4o gpt-4o-mini",
    "2027-01-22": "claude-opus-4-5",
    "2027-04-01": "gpt-5.1 gpt-5.4-nano",
}
_SOON = timedelta(days=90)
_BY_FAMILY = {name: date.fromisoformat(day) for day, names in _LAST_DAYS.items() for name in names.split()}


def shutdown_of(entry: Json) -> date | None:
    """Of a model's entry in a policy. One with a price of its own may be served by someone else."""
    return None if "price" in entry else _BY_FAMILY.get(family_of(entry.get("name", "")))


def is_shut_down(entry: Json) -> bool:
    return (shutdown_of(entry) or date.max) <= date.today()


def ending_note(entry: Json) -> str | None:
    day = shutdown_of(entry)
    if day is None or day > date.today() + _SOON:
        return None
    ends = "shut it down" if is_shut_down(entry) else "will shut it down"
    return f"the policy uses {entry['name']}, and its maker {ends} on {day}; tune again with another model in its place"
