"""What was served, spent, compared and changed, in SQLite. It reads a decision log's lines."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.logs.decisions import served_answer
from kenroute.evaluation.sources.logs.scores import PASS_MARK
from kenroute.messages.queries import parse_query
from kenroute.records import Json
from kenroute.router.operations.decision_log import now
from kenroute.storage import PRIVATE

BOOKS = "books.sqlite"
FORMAT_VERSION = 1
OTHERS = "(others)"
_MOST_APPLICATIONS = 50
_MOST_COMPARISONS = 100_000
_MOST_EXAMPLES = 20
_EXAMPLE = 1500  # characters of each text
_TABLES = f"""
create table if not exists totals (
    day, application, model, route, requests, cheap, spent, known, input, output, shadowed, unpriced,
    primary key (day, application, model, route)
);
create table if not exists days (day primary key, learning default 0, liked default 0, disliked default 0);
create table if not exists comparisons (conversation, application, weight, gain, served_tokens, baseline_tokens);
create table if not exists examples (time, application, model, question, served, baseline);
create table if not exists changes (time, policy, why);
create table if not exists lessons (id primary key) without rowid;
create table if not exists facts (name primary key, value);
pragma user_version = {FORMAT_VERSION};
"""
# `cheap` counts the requests that another model than the baseline answered. The baseline's cost is `known` for the
# rest. For those it is `input` and `output`: the served tokens at its prices.
_AMOUNTS = ("requests", "cheap", "spent", "known", "input", "output", "shadowed", "unpriced")
_ADD = (
    f"insert into totals values (?, ?, ?, ?, {', '.join('?' * len(_AMOUNTS))}) on conflict do update set "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS)
)


class Books:
    """For one thread at a time. Processes may share the file. With no path, it is in memory."""

    def __init__(self, path: Path | None = None) -> None:
        try:
            if path and not path.exists():
                os.close(os.open(path, os.O_CREAT, PRIVATE))
            self._db = sqlite3.connect(path or "", timeout=30, isolation_level=None, check_same_thread=False)
            [(version,)] = self._db.execute("pragma user_version")
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}; upgrade kenroute to read it")
            self._db.execute("pragma synchronous = normal")
            if not version:
                self._db.executescript(f"pragma journal_mode = wal; {_TABLES}")
            self._applications = {name for (name,) in self._db.execute("select distinct application from totals")}
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"cannot use {path} ({error}); restore it, or name another folder") from None
        self._db.row_factory = sqlite3.Row

    @contextmanager
    def together(self) -> Iterator[None]:
        self._db.execute("begin immediate")
        with self._db:
            yield

    def close(self) -> None:
        self._db.close()

    def rows(self, query: str, *values: Any) -> list[Json]:
        return list(map(dict, self._db.execute(query, values)))

    def fact(self, name: str) -> Any:
        found = self.rows("select value from facts where name = ?", name)
        return json.loads(found[0]["value"]) if found else None

    def set_fact(self, name: str, value: Any) -> None:
        query = "insert into facts values (:name, :new) on conflict do update set value = :new where value != :new"
        self._db.execute(query, {"name": name, "new": json.dumps(value)})

    def add(self, line: Json) -> None:
        day, baseline = line["time"][:10], line.get("baseline") or {}
        if line["kind"] == "feedback":
            self._add_to_day(day, "liked" if line["score"] >= PASS_MARK else "disliked", 1)
            return
        spent, is_answer = line.get("cost", {}).get("total", 0.0), "finish_reason" in line
        amounts = {"requests": is_answer, "cheap": "input" in baseline, "spent": spent}
        amounts |= {"input": baseline.get("input", 0.0), "output": baseline.get("output", 0.0)}
        if not amounts["cheap"]:  # no saving is claimed where the baseline's cost is not known
            amounts |= {"known": baseline.get("cost", spent), "unpriced": is_answer and not baseline}
        if "cost" in (shadow := line.get("shadow") or {}):
            amounts |= {"cheap": shadow["route"] != line["route"], "shadowed": shadow["cost"]["total"] - spent}
        place = (day, self._application(line), line.get("model") or "", line.get("route") or "")
        if is_answer or spent:
            self._db.execute(_ADD, (*place, *(amounts.get(name, 0) for name in _AMOUNTS)))

    def compare(self, line: Json) -> None:
        """Keep the comparison that the line holds, if it has a verdict."""
        other = line.get("audit") or line.get("shadow") or {}
        gain = other.get("gain", {True: 0, False: -1, None: None}[other.get("agrees")])
        if gain is None:
            return
        cheap, large = (line, other) if "audit" in line else (other, line)
        tokens = (one.get("answer_usage", {}).get("output_tokens", 0) for one in (cheap, large))
        who = line.get("conversation_id") or line["id"], self._application(line)
        self._insert("comparisons", _MOST_COMPARISONS, *who, 1 / line.get("share", 1), gain, *tokens)
        if gain < 0 and line.get("messages"):
            texts = parse_query(line["messages"]).question, served_answer(cheap), served_answer(large)
            shown = (
                text if len(text) <= _EXAMPLE else f"{text[: _EXAMPLE // 2]} [...] {text[-_EXAMPLE // 2 :]}"
                for text in texts
            )
            self._insert("examples", _MOST_EXAMPLES, line["time"], who[1], cheap.get("model"), *map(_storable, shown))

    def learnt(self, cost: float, day: str | None = None) -> None:
        self._add_to_day(day or now()[:10], "learning", cost)

    def changed(self, policy: str, why: str, time: str | None = None) -> None:
        self._db.execute("insert into changes values (?, ?, ?)", (time or now(), policy, why))

    def keep_lesson(self, request_id: str) -> None:
        self._db.execute("replace into lessons values (?)", (request_id,))

    def is_lesson(self, request_id: str) -> bool:
        return bool(self.rows("select id from lessons where id = ?", request_id))

    def forget_lessons(self) -> None:
        self._db.execute("delete from lessons")

    def _application(self, line: Json) -> str:
        name = _storable(line.get("application", ""))
        if len(self._applications) < _MOST_APPLICATIONS:
            self._applications.add(name)
        return name if name in self._applications else OTHERS

    def _add_to_day(self, day: str, name: str, amount: float) -> None:
        query = (
            f"insert into days (day, {name}) values (?, ?) on conflict do update set {name} = {name} + excluded.{name}"
        )
        self._db.execute(query, (day, amount))

    def _insert(self, table: str, most: int, *values: Any) -> None:
        added = self._db.execute(f"insert into {table} values ({', '.join('?' * len(values))})", values)
        self._db.execute(f"delete from {table} where rowid <= ?", ((added.lastrowid or 0) - most,))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
