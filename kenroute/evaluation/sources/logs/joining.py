"""Joins calls, requests and scores into rows. All of it waits in a database on disk, not in memory."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.logs.decisions import FEEDBACK
from kenroute.evaluation.sources.logs.entries import (
    CUT,
    NO_TOOLS,
    REDACTED,
    UNKNOWN,
    LeftOut,
    LoggedCall,
    Score,
)
from kenroute.evaluation.sources.logs.scores import PASS_MARK, chosen_score, passed
from kenroute.evaluation.sources.questions.outcomes import UNNAMED
from kenroute.evaluation.sources.questions.rows import SETTINGS
from kenroute.messages.conversation import unmarked
from kenroute.messages.fields import FieldError
from kenroute.messages.queries import parse_query
from kenroute.models.providers import ELSEWHERE
from kenroute.records import Json, filled, not_null, without
from kenroute.storage import digest
from kenroute.telling import Note

_SCHEMA = """
pragma journal_mode = off;
pragma synchronous = off;
pragma cache_size = -16000;
create table bodies (body text);
create table prompts (prompt text unique, question text, body integer);
create table calls (id text unique, prompt text, model text, outcome text, about text, request text, source text);
create table requests (request text, model text, prompt text, about text, is_answered default 0);
create table unanswered (request text primary key);
create table targets (target text, call integer);
create table scores (target text, name text, value text);
create index calls_by_prompt on calls (prompt, model);
create index prompts_by_question on prompts (question);
create index requests_by_name on requests (request);
create index targets_by_name on targets (target);
"""
_MARKS = {"redacted-by-litellm": REDACTED, "litellm_truncated": CUT, "<truncated due to size exceeding limit>": CUT}
_MARKS |= {"[base64_data truncated": CUT, "@@@langfuseMedia:": CUT, "__REDACTED__": REDACTED}
_MARKS |= {"<fully masked due to": REDACTED}
_MARKS |= {'"[REDACTED]"': REDACTED, '"<redacted>"': REDACTED}  # in quotes: a whole message, not a masked name in one
_LABELS = ("id", "set", "conversation_id", "settings")  # of a call, which play no part in joining
_REASONS = 40  # kinds of trouble that are told apart


class Joiner:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which goes when it is closed
        self._db.executescript(_SCHEMA)
        self._has_loose_scores = False  # ones that no format has made a grade of
        self.left_out: Counter[str] = Counter()
        self._places: dict[str, str] = {}

    def close(self) -> None:
        self._db.close()

    def leave_out(self, reason: str, place: object) -> None:
        if reason not in self.left_out and len(self.left_out) >= _REASONS:
            reason = "records with other trouble"
        self.left_out[reason] += 1
        self._places.setdefault(reason, str(place))

    def losses(self) -> list[str]:
        return [f"left out {why}: {n:,}, such as {self._places[why]}" for why, n in self.left_out.most_common()]

    def add(self, entries: Iterator[LoggedCall | Score], source: str, is_graded: bool) -> None:
        """One record's entries. From the first that cannot be used, it is left out and counted."""
        try:
            for entry in entries:
                if isinstance(entry, Score):
                    self._has_loose_scores |= not is_graded
                    self._add_score(*entry)
                else:
                    self._add_call(entry, source)
        except LeftOut as left:
            self.leave_out(left.reason, source)
            if left.request:
                self._db.execute("insert or ignore into unanswered values (?)", (left.request,))
        except FieldError:
            self.leave_out(UNKNOWN, source)
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError, sqlite3.ProgrammingError):
            self.leave_out("records that lack or misuse a field of their format", source)

    def _add_score(self, target: str, name: str, value: Any) -> None:
        self._db.execute("insert into scores values (?, ?, ?)", (target, name, json.dumps(value)))

    def _add_call(self, entry: LoggedCall, source: str) -> None:
        entry.model, has_address, _ = entry.model.partition("@http")  # an address in a log is never kept
        provider = ELSEWHERE if has_address else entry.provider
        if provider and entry.outcome:
            entry.outcome["provider"] = provider
        outcome = _checked(entry.outcome)
        if entry.outcome and entry.messages and not entry.settings.get("tools"):
            turns = [*entry.messages, entry.outcome]
            if any(turn.get("tool_calls") for turn in turns):  # other models would be paid to answer without them
                raise LeftOut(NO_TOOLS)
        prompt = None if entry.messages is None else self._prompt(entry)
        about = {"id": entry.label or entry.id, "set": entry.set, "answers": entry.answers}
        about |= filled({"conversation_id": entry.conversation, "settings": without(entry.settings, SETTINGS)})
        about |= not_null({"time": entry.time})
        if entry.request and entry.outcome is None:
            asked = (entry.request, entry.model, prompt, json.dumps(about))
            self._db.execute("insert into requests values (?, ?, ?, ?, 0)", asked)
            return
        # Some servers give every reply one id, so a copy is a call with the same id, prompt and answer.
        answer = entry.outcome and entry.outcome.get("answer")
        name = digest([entry.id, prompt or entry.request, answer]) if entry.id else None
        values = (name, prompt, entry.model, outcome, json.dumps(about), entry.request, source)
        added = self._db.execute("insert or ignore into calls values (?, ?, ?, ?, ?, ?, ?)", values)
        if not added.rowcount:
            raise LeftOut("copies of a call that was already read")
        own = f"call {added.lastrowid}" if entry.scores else ""
        targets = {entry.id, own, *entry.targets} - {""}
        self._db.executemany("insert into targets values (?, ?)", [(target, added.lastrowid) for target in targets])
        for score, value in entry.scores.items():
            self._has_loose_scores |= score == FEEDBACK
            self._add_score(own, score, value)

    def _prompt(self, call: LoggedCall) -> str:
        try:
            query = parse_query(call.messages, call.documents, **call.settings)
        except InputError as error:
            raise LeftOut(f"calls whose prompt cannot be used ({error})") from None
        bare = {"question": query.question.strip()}
        is_bare = len(query.messages) == 1 and not query.messages[0].media
        rest = {name: value for name, value in call.settings.items() if name in SETTINGS}
        rest |= not_null({"documents": call.documents})
        body = (bare if is_bare and not query.messages[0].parts else {"messages": call.messages}) | rest
        # One model's log may have cache marks where another's has none.
        plain = bare if is_bare else {"messages": list(map(unmarked, call.messages or ()))}
        name = digest(plain | rest | filled({"tools": list(map(unmarked, rest.get("tools", ())))}))
        if not self._db.execute("select 1 from prompts where prompt = ?", (name,)).fetchone():
            place = self._db.execute("insert into bodies values (?)", (_checked(body),)).lastrowid
            question = None if query.history else digest(bare)
            self._db.execute("insert into prompts values (?, ?, ?)", (name, question, place))
        return name

    def match_batches(self) -> None:
        """Give each Batch reply its request's prompt. With no output file at all, the requests are bare questions."""
        db = self._db
        has_output = db.execute("select 1 from calls where request != '' union select 1 from unanswered").fetchone()
        replies = db.execute("select rowid, request, model, source from calls where request != '' order by rowid")
        for call, request, model, source in replies:
            asked = db.execute("select model, prompt, about from requests where request = ?", (request,)).fetchall()
            prompts = {prompt: about for _, prompt, about in asked}
            if len(prompts) > 1:  # a reply names the model as it was asked for, or with a date after it
                nearest = max((name for name, *_ in asked if model.startswith(name)), key=len, default=None)
                prompts = {prompt: about for name, prompt, about in asked if name == nearest}
            if len(prompts) == 1:
                change = "update calls set prompt = ?, about = json_patch(about, ?) where rowid = ?"
                db.execute(change, (*prompts.popitem(), call))
            elif asked:
                self.leave_out(
                    "Batch replies whose custom_id several prompts share (import each batch alone first)", source
                )
            else:
                self.leave_out("Batch replies without their request (add the input file)", source)
            db.execute("update requests set is_answered = 1 where request = ?", (request,))
        waiting = "select request, prompt, about from requests where not is_answered and request not in unanswered"
        for request, prompt, about in db.execute(waiting):
            if has_output:
                self.leave_out("Batch requests without a reply", request)
            else:
                db.execute("insert into calls values (null, ?, '', 'null', ?, '', '')", (prompt, about))

    def grade(self, asked: str | None, mark: float | None, note: Note) -> None:
        """By the score that was asked for, or the likely one, if its scale is known."""
        if not (asked or mark is not None or self._has_loose_scores):
            return
        names = [name for (name,) in self._db.execute("select distinct name from scores order by name")]
        name = chosen_score(names, asked)
        if not name:
            note(f"no score is used as the grade; choose one with --score. The logs hold: {', '.join(names[:12])}")
            return
        number = "cast(trim(value, '\"') as real)"  # words count as 0
        [(low, high)] = self._db.execute(f"select min({number}), max({number}) from scores where name = ?", (name,))
        if mark is None and (low < 0 or high > 1):
            note(f"score '{name}' runs from {low:g} to {high:g}, so it is not used; say what passes with --pass-mark")
            return
        note(f"an answer is right if its score '{name}' is at least {PASS_MARK if mark is None else mark:g}")
        for target, value in self._db.execute("select target, value from scores where name = ?", (name,)):
            calls = self._db.execute("select call from targets where target = ? limit 2", (target,)).fetchall()
            grade = passed(json.loads(value), mark)
            if len(calls) > 1:
                self.leave_out("scores of a trace with several calls", target)
            elif not calls and name == FEEDBACK:
                self.leave_out("feedback on requests that the log does not hold", target)
            elif calls and grade is None:
                self.leave_out("scores that are neither a pass nor a failure", f"{name} = {value[:40]}")
            elif calls:
                change = "update calls set outcome = json_set(outcome, '$.correct', json(?)) where rowid = ?"
                self._db.execute(change, (json.dumps(grade), *calls[0]))

    def rows(self, model: str | None, advance: Callable[[float], None]) -> Iterator[Json]:
        """A prompt has as many rows as any one model was asked it, since repeats are part of the bill.

        `advance` takes the share that is done.
        """
        db = self._db
        db.execute("update calls set model = ? where model = '' and outcome != 'null'", (model or UNNAMED,))
        [(total,)] = db.execute("select count(*) from prompts")
        prompts = "select prompt, question, bodies.body from prompts join bodies on bodies.rowid = prompts.body"
        for done, (prompt, question, text) in enumerate(db.execute(f"{prompts} order by prompts.rowid"), 1):
            if done % 256 == 0:
                advance(done / total)
            asked = "select model, count(*) from calls where prompt = ? group by model order by min(rowid)"
            counts = Counter(dict(db.execute(asked, (prompt,)).fetchall()))
            if len(counts) > 1:
                del counts[""]
            elif "" in counts and prompt == question and self._is_logged(question):
                continue  # it only lends its gold answers
            calls = {name: self._repeating(prompt, name) for name in counts}
            body, known = json.loads(text), self._bare(question) if counts else {}
            for _ in range(max(counts.values(), default=0)):
                yield _row(body, known, {name: next(each) for name, each in calls.items()})

    def _repeating(self, prompt: str, model: str) -> Iterator[tuple[str, str]]:
        """A model that was asked less often repeats its answers, so that none is paid for again."""
        while True:
            yield from self._db.execute(
                "select outcome, about from calls where prompt = ? and model = ? order by rowid", (prompt, model)
            )

    def _bare(self, question: str | None) -> Json:
        """What a question file says of this question. It holds under any system prompt."""
        found = self._db.execute("select about from calls where prompt = ? and model = ''", (question,)).fetchone()
        return json.loads(found[0]) if found else {}

    def _is_logged(self, question: str) -> bool:
        logged = "select 1 from prompts join calls using (prompt) where question = ? and model != '' limit 1"
        return bool(self._db.execute(logged, (question,)).fetchone())


def _checked(value: Any) -> str:
    text = json.dumps(value)
    for mark, reason in _MARKS.items():
        if mark in text:
            raise LeftOut(reason)
    return text


def _row(body: Json, known: Json, calls: dict[str, tuple[str, str]]) -> Json:
    outcomes = {model: json.loads(outcome) for model, (outcome, _) in calls.items() if model}
    for model, outcome in list(outcomes.items()):
        if_rated = outcome.pop("if_rated", None)  # of an answer that kenroute served
        if if_rated is not None and "correct" in outcome:
            outcome["rated"] = True
        elif if_rated:
            del outcomes[model]
    abouts = [json.loads(about) for _, about in calls.values()]
    answers = list(dict.fromkeys(gold for about in abouts for gold in about["answers"])) or known.get("answers")
    abouts += [known] if known else []
    if not answers and (reply := outcomes.get(UNNAMED, {}).get("answer", "").strip()):
        answers = [reply]
    labels = {key: next((about[key] for about in abouts if about.get(key)), "") for key in _LABELS}
    row = labels | body | {"answers": answers, "outcomes": outcomes}
    times = [about["time"] for about in abouts if "time" in about]
    return {key: value for key, value in row.items() if value or key in body} | ({"time": times[0]} if times else {})
