"""A run in memory: its rows, and what each route and signal gave on them."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kenroute.cascades.contract import broken
from kenroute.cascades.costs import priced
from kenroute.cascades.needs import Draft, Reading
from kenroute.errors import KenrouteError
from kenroute.evaluation.runs.entries import (
    draft_entry,
    error_entry,
    logged_draft,
    logged_reading,
    parse_draft,
    parse_error,
    parse_spent,
    with_tokens,
    work_entry,
)
from kenroute.evaluation.runs.journal import Journal
from kenroute.evaluation.sources.conversations import Call, Links, in_common, link
from kenroute.grading.final import Final, final_answer
from kenroute.measures.case import Spend
from kenroute.messages.conversation import Trail, trail_of
from kenroute.messages.queries import Query, parse_query
from kenroute.policies.fingerprints import Fingerprint
from kenroute.policies.loading import parse_policy
from kenroute.policies.schema import Policy
from kenroute.records import Json, filled, without
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Key
from kenroute.storage import PathLike, digest

_INLINE = 32  # a vector up to this size stands in the journal itself


@dataclass(frozen=True)
class Grading:
    grader: str = "contains"  # or judge, or pairwise
    judge: str | None = None  # the policy's name for the judge
    judge_model: str | None = None
    reference: str | None = None  # the route whose answers stand in for gold ones
    counts_wins: bool = False  # the judge also says where an answer is better than the reference's

    @property
    def measure(self) -> str:
        return "agreement" if self.reference else "accuracy"

    def __str__(self) -> str:
        name = f"judge {self.judge_model}" if self.judge else self.grader
        if self.grader == "pairwise":
            name += " side by side" if self.counts_wins else " in both orders"
        return f"{name}, against route {self.reference}" if self.reference else name


@dataclass(frozen=True)
class RunRow:
    """Rows with the same `query` share their signals and answers."""

    key: str  # the query's digest and the number of the repeat
    query: str  # a digest of the messages, documents and settings
    id: str
    messages: list[Json]
    documents: list[Json] | None = None
    answers: list[str] = field(default_factory=list)
    set: str = ""
    outcomes: dict[str, Json] = field(default_factory=dict)  # by route: a LoggedOutcome's fields
    settings: Json = field(default_factory=dict)  # of the request
    conversation: str = ""  # its id, where the file gives one
    time: float | None = None  # in seconds

    def parsed(self) -> Query:
        return parse_query(self.messages, self.documents, **self.settings)

    def has_text(self, route: str) -> bool:
        """False where a log gives the route's grade without its answer."""
        logged = self.outcomes.get(route)
        return not logged or logged.get("answer") is not None or bool(logged.get("tool_calls"))

    def rating(self, route: str | None) -> bool | None:
        """A user's feedback on the route's answer."""
        logged = self.outcomes.get(route or "", {})
        return logged["correct"] if logged.get("rated") else None

    @cached_property
    def question(self) -> str:
        return parse_query(self.messages).question

    @cached_property
    def trail(self) -> Trail:
        return trail_of(self.parsed())


def links_of(rows: Sequence[RunRow]) -> Links:
    return link([Call(row.trail, row.conversation, row.time) for row in rows])


def conversations_of(rows: Sequence[RunRow]) -> list[list[RunRow]]:
    return [[rows[number] for number in numbers] for numbers in links_of(rows).conversations()]


_ROW_FIELDS = [one.name for one in fields(RunRow)]


@dataclass
class Finding:
    """What one step of recording learned about one query."""

    query: str
    readings: dict[Key, Reading] = field(default_factory=dict)
    route: str | None = None
    draft: Draft | None = None  # with an Unsupported error where the route cannot take the query
    seconds: dict[str, float] = field(default_factory=dict)  # by unit of work


class Run:
    policy: Policy  # as of the last recording

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.journal = Journal(folder)
        self.grading = Grading()
        self.routes: dict[str, Fingerprint] = {}
        self.signals: dict[Key, Fingerprint] = {}
        self.files: dict[str, list[str]] = {}  # the keys of each data file's rows
        self.drafts: dict[str, dict[str, Draft]] = defaultdict(dict)  # by route and query
        self.readings: dict[Key, dict[str, Reading]] = defaultdict(dict)  # by signal and query
        self.seconds: dict[str, dict[str, float]] = defaultdict(dict)  # by query and unit of work
        self.grades: dict[str, bool] = {}  # by a digest of all that the grade rests on
        self.wins: set[str] = set()  # those of the grades whose answer is better than the reference's
        self._rows: dict[str, RunRow] = {}
        self._last_messages: list[Json] = []  # a row's entry `repeats` so many of the entry's before it
        self._repriced: Collection[str] = ()
        self._migrated: list[Finding] = []  # of a version 1 run, until it is next written
        self._lock = threading.Lock()

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        run = cls(Path(folder))
        manifest = run.journal.read_manifest()
        try:
            run.grading, run.routes = Grading(**manifest["grading"]), manifest["routes"]
            run.signals = {Key.parse(text): parts for text, parts in manifest["signals"].items()}
            plain = manifest["policy"]
            for entry in run.journal.entries():
                run._apply(entry)
        except (KeyError, TypeError, AttributeError) as error:
            raise run.journal.damaged(f"an entry lacks or misuses {error}") from None
        run.policy = parse_policy(plain, run.folder, str(run.folder / "run.json"), needs_profile=False)
        if manifest["version"] == 1:
            run._migrate()
        run.use(run.policy)
        return run

    def use(self, policy: Policy, repriced: Collection[str] = ()) -> None:
        """Price all work by this policy. For the models in `repriced`, that overrules the costs that a log gave."""
        self.policy, self._repriced = policy, {*self._repriced, *repriced}

        def at_our_price(spend: Spend) -> Spend:
            return replace(spend, usage=replace(spend.usage, reported_cost=None)) if spend.model in repriced else spend

        tables: list[Json] = [*self.drafts.values(), *self.readings.values()]
        for table in tables:
            for query, done in table.items():
                if not done.has_tokens:
                    continue
                spent = priced(policy, {unit: tuple(map(at_our_price, spends)) for unit, spends in done.spent.items()})
                if spent != done.spent:
                    table[query] = replace(done, spent=spent)

    @property
    def rows(self) -> list[RunRow]:
        return [self._rows[key] for key in dict.fromkeys(key for keys in self.files.values() for key in keys)]

    def save_manifest(self) -> None:
        self.add(self._migrated)  # first, since the old manifest's prices are what explains them
        self._migrated = []
        signals = {str(key): parts for key, parts in self.signals.items()}
        self.journal.write_manifest(
            {
                "policy": self.policy.to_dict(),
                "grading": asdict(self.grading),
                "routes": self.routes,
                "signals": signals,
            }
        )

    def set_rows(self, file: str, rows: Sequence[RunRow], kept: Iterable[str] = ()) -> None:
        """Make these the rows of a data file, after those of its earlier rows whose keys are in `kept`."""
        entries: list[Json] = []
        earlier: list[Json] = []
        for row in rows:
            if self._rows.get(row.key) != row:
                count, earlier = in_common(row.messages, earlier), row.messages
                entry = {"kind": "row", **{name: getattr(row, name) for name in _ROW_FIELDS}}
                entries.append(entry | {"messages": row.messages[count:]} | filled({"repeats": count}))
        keys = list(dict.fromkeys([*kept, *(row.key for row in rows)]))
        if keys != self.files.get(file):
            entries.append({"kind": "file", "file": file, "rows": keys})
        self._write(entries)

    def add(self, findings: Sequence[Finding]) -> None:
        values = (reading.value for finding in findings for reading in finding.readings.values())
        large = [value for value in values if isinstance(value, np.ndarray) and value.size > _INLINE]
        names = iter(self.journal.write_arrays(large) if large else ())
        entries = []
        for finding in findings:
            signals = {}
            for key, reading in finding.readings.items():
                if isinstance(reading.value, KenrouteError):
                    stored = error_entry(reading.value)
                elif np.size(reading.value) > _INLINE:
                    stored = {"array": next(names)}
                else:
                    stored = {"value": np.asarray(reading.value, float).tolist()}
                signals[str(key)] = stored | work_entry(reading)
            entry: Json = {
                "kind": "finding",
                "query": finding.query,
                "signals": signals,
                "seconds": finding.seconds,
            }
            if finding.draft:
                entry |= {"route": finding.route, "draft": draft_entry(finding.draft)}
            entries.append(entry)
        self._write(entries)

    def remember(self, finding: Finding) -> None:
        """In memory only."""
        for key, reading in finding.readings.items():
            self.readings[key][finding.query] = reading
        if finding.route and finding.draft:
            self.drafts[finding.route][finding.query] = finding.draft
        self.seconds[finding.query] = finding.seconds | self.seconds[finding.query]

    def add_grades(self, grades: Mapping[str, bool], cost: float = 0.0, wins: Sequence[str] = ()) -> None:
        entry = {"kind": "grades", "grades": dict(grades), "cost": cost, **filled({"wins": list(wins)})}
        self._write([entry] if grades else [])

    def forget(self, keys: Sequence[Key]) -> None:
        self._write([{"kind": "forget", "signals": [str(key) for key in keys]}] if keys else [])

    def draft(self, row: RunRow, route: str) -> Draft | None:
        """The route's answer, logged or generated. None if it is not recorded yet."""
        if logged := row.outcomes.get(route):
            draft = logged_draft(self.policy, route, logged, repriced=self.policy.model_of(route) in self._repriced)
            if not row.settings.keys().isdisjoint(("tools", "response_format")) and row.has_text(route):
                fault = broken(row.parsed().settings, draft.text, draft.tool_calls, draft.finish_reason)
                return replace(draft, broken=fault)
            return draft
        return self.drafts[route].get(row.query)

    def reading(self, row: RunRow, key: Key) -> Reading | None:
        if key.scope in row.outcomes and REGISTRY[key.name].stage == "verify":
            return logged_reading(key.name, row.outcomes[key.scope])  # what was recorded is of another answer
        return self.readings[key].get(row.query)

    def golds(self, row: RunRow) -> list[str] | None:
        """What the row's answers are graded against. None while the reference has given no answer."""
        if self.grading.reference is None:
            return row.answers
        draft = self.draft(row, self.grading.reference)
        return None if draft is None or draft.error else [draft.text]

    def grade_key(self, row: RunRow, route: str) -> str | None:
        """The name of this answer's grade, or None if there is nothing to grade yet."""
        draft, golds, grading = self.draft(row, route), self.golds(row), self.grading
        if draft is None or draft.error or golds is None:
            return None
        basis: list[object] = [
            grading.grader,
            grading.judge_model,
            bool(grading.reference),
            row.query,
            draft.text,
            golds,
        ]
        reference = self.draft(row, grading.reference) if grading.reference else None
        if reference and (draft.tool_calls or reference.tool_calls):
            basis.append([[[call.name, call.arguments] for call in one.tool_calls] for one in (draft, reference)])
        return digest([*basis, "wins"] if grading.counts_wins else basis)

    def final(self, row: RunRow, route: str) -> Final | None:
        """None where the run lacks the answer's text."""
        draft = self.draft(row, route) if row.has_text(route) else None
        return final_answer(draft.text, draft.tool_calls, row.question) if draft and not draft.error else None

    def grade(self, row: RunRow, route: str) -> bool | None:
        if route == self.grading.reference:
            return True if self.golds(row) else None
        if self.grading.reference is None and (logged := row.outcomes.get(route, {}).get("correct")) is not None:
            return logged
        key = self.grade_key(row, route)
        if key and row.rating(self.grading.reference) is False:
            return True  # nothing is worse than a wrong answer
        if key and (rating := row.rating(route)) is not None:
            return rating
        return self.grades.get(key or "")

    def is_better(self, row: RunRow, route: str) -> bool:
        """Than the reference's answer."""
        own, reference = row.rating(route), row.rating(self.grading.reference)
        if own is False or reference:
            return False
        if own and reference is False:
            return self.grading.counts_wins
        return bool(self.wins) and self.grade_key(row, route) in self.wins

    def _migrate(self) -> None:
        for route in self.policy.answering:
            for query, old in self.drafts[route.name].items():
                finding = Finding(query, route=route.name, draft=with_tokens(self.policy, route, old))
                if finding.draft is not old:
                    self._migrated.append(finding)
                    self.remember(finding)

    def _write(self, entries: Sequence[Json]) -> None:
        if entries:
            with self._lock:
                self.journal.append(entries)
                for entry in entries:
                    self._apply(entry)

    def _apply(self, entry: Json) -> None:
        kind = entry["kind"]
        if kind == "row":
            self._last_messages = self._last_messages[: entry.get("repeats", 0)] + entry["messages"]
            self._rows[entry["key"]] = RunRow(**without(entry, ["kind", "repeats"]) | {"messages": self._last_messages})
        elif kind == "file":
            self.files[entry["file"]] = entry["rows"]
        elif kind == "grades":
            self.grades |= entry["grades"]
            self.wins.update(entry.get("wins", ()))
        elif kind == "forget":
            for text in entry["signals"]:
                self.readings.pop(Key.parse(text), None)
        elif kind == "finding":
            finding = Finding(entry["query"], route=entry.get("route"), seconds=entry["seconds"])
            for text, stored in entry["signals"].items():
                finding.readings[Key.parse(text)] = Reading(self._value(stored), spent=parse_spent(stored))
            if "draft" in entry:
                finding.draft = parse_draft(entry["draft"])
            self.remember(finding)

    def _value(self, stored: Json) -> Any:
        if "error" in stored:
            return parse_error(stored)
        if "array" in stored:
            return self.journal.array(stored["array"])
        return np.array(stored["value"]) if isinstance(stored["value"], list) else float(stored["value"])
