"""A random sample of a log's conversations, each of them whole."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing

from kenroute.evaluation.sources.conversations import Call, in_common, link, repeated_size
from kenroute.evaluation.sources.questions.rows import MAX_BYTES, MAX_FILE_BYTES, SETTINGS
from kenroute.messages.conversation import trail_of
from kenroute.messages.queries import parse_query
from kenroute.records import Json
from kenroute.storage import digest
from kenroute.telling import Note, counted

_LABEL_BYTES = 50
_ROOM = 0.95  # a reader counts a little ahead of the rows that it has seen


def sampled(rows: Iterable[Json], limit: int, note: Note) -> Iterator[Json]:
    """Shuffled, and no more than a question file may hold. Only the last conversation may lose its end.

    Its lot follows from its first prompt, so a larger limit or a longer log keeps the rows that were already paid for.
    """
    with closing(sqlite3.connect("")) as db:
        db.execute("create table rows (number integer primary key, row text)")
        calls, lots, repeats = [], [], Counter[str]()
        for number, row in enumerate(rows):
            prompt = row.get("question") or row["messages"]
            query = parse_query(prompt, **{name: row.get(name) for name in SETTINGS})
            calls.append(Call(trail_of(query), row.get("conversation_id", ""), row.get("time")))
            name = digest(prompt)
            lots.append(digest([name, repeats[name]]))
            repeats[name] += 1
            db.execute("insert into rows values (?, ?)", (number, json.dumps(row)))
        conversations = sorted(link(calls).conversations(), key=lambda numbers: lots[numbers[0]])
        order = [(number, numbers) for numbers in conversations for number in numbers]
        named = Counter(call.id for call in calls)
        taken = size = repeated = 0
        earlier: list[Json] = []
        for number, numbers in order[:limit]:
            [(text,)] = db.execute("select row from rows where number = ?", (number,))
            row = json.loads(text)
            messages = row.get("messages", [])
            size += len(text) + _LABEL_BYTES
            repeated += repeated_size(messages, in_common(messages, earlier))
            if size - repeated > _ROOM * MAX_BYTES or size > MAX_FILE_BYTES:
                break
            taken, earlier = taken + 1, messages
            row.pop("conversation_id", None)
            if len(numbers) > 1:  # a sample no longer shows which of many like openings was continued
                name = calls[numbers[0]].id
                row["conversation_id"] = name if name and named[name] == len(numbers) else lots[numbers[0]]
            yield row
        if taken < len(calls):
            why = "--limit changes that" if taken == limit else "a question file holds no more"
            whole = " as whole conversations" if len(conversations) < len(calls) else ""
            note(f"took {taken:,} of {counted(len(calls), 'row')}, drawn at random{whole}; {why}")
