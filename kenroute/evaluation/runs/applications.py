"""Which application sent each row: by the log's tags, the system prompt, the tools and the schema."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from kenroute.evaluation.runs.run import RunRow
from kenroute.messages.queries import leading_system

NO_NAME = "(no set)"
_FEWEST_ROWS = 10  # of an application that is told by its prompt
_COMMON = 0.03  # of the conversations. A rarer sentence is a user's name or a passage, and no part of a template
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_NAME = 60  # characters
Traits = tuple[str, ...]


def applications_of(rows: Sequence[RunRow], conversations: np.ndarray) -> np.ndarray:
    """A name for each row. Its set comes first, and then what tells it from the set's other rows."""
    traits = list(map(_traits, rows))
    _sentences.cache_clear()
    seen: dict[str, set[int]] = defaultdict(set)
    for own, conversation in set(zip(traits, conversations.tolist(), strict=True)):
        for trait in own:
            seen[_masked(trait)].add(conversation)
    fewest = max(_COMMON * len(set(conversations.tolist())), 3)
    common = {own: tuple(key for key in map(_masked, own) if len(seen[key]) >= fewest) for own in set(traits)}
    sizes = Counter((row.set, common[own]) for row, own in zip(rows, traits, strict=True))
    names: dict[tuple[str, Traits], str] = {}
    for tag in dict.fromkeys(tag for tag, _ in sizes):
        kinds = [kind for (own, kind), size in sizes.items() if own == tag and size >= _FEWEST_ROWS]
        shared = set.intersection(*map(set, kinds)) if kinds else set()
        for number, kind in enumerate(kinds if len(kinds) > 1 else (), 1):
            telling = next((trait for trait in kind if trait not in shared), next(iter(kind), "no system prompt"))
            name = f"{tag}: {telling[:_NAME]}" if tag else telling[:_NAME]
            names[tag, kind] = f"{name} ({number})" if name in names.values() else name
    found = [names.get((row.set, common[own]), row.set or NO_NAME) for row, own in zip(rows, traits, strict=True)]
    return np.array(found, object)


def _traits(row: RunRow) -> Traits:
    if not (row.settings or row.messages[0]["role"] != "user"):
        return ()
    query = row.parsed()
    traits = [sentence for message in leading_system(query.messages) for sentence in _sentences(message.text)]
    if tools := sorted(str((tool.get("function") or tool).get("name")) for tool in query.settings.tools):
        traits.append(f"tools: {', '.join(tools)}")
    if form := query.settings.response_format:
        inner = form.get("json_schema") or {}
        traits.append(f"JSON: {inner.get('name', '')} {', '.join((inner.get('schema') or {}).get('properties', ()))}")
    return tuple(traits)


@cache
def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _masked(trait: str) -> str:
    """A date or an id does not make another application."""
    return re.sub(r"\d[\d:./-]{2,}", "#", trait)
