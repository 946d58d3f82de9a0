"""`import`: the logs and evals of other tools, as one question file with outcomes."""

import os
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.sources.logs.context import with_context
from kenroute.evaluation.sources.logs.entries import Origin
from kenroute.evaluation.sources.logs.formats import DECISIONS, QUESTIONS, READ, format_of, is_logged
from kenroute.evaluation.sources.logs.joining import Joiner
from kenroute.evaluation.sources.logs.sampling import sampled
from kenroute.evaluation.sources.questions.rows import Row, read_rows
from kenroute.evaluation.sources.reading.fields import Numbered
from kenroute.evaluation.sources.reading.files import records, suffix_of
from kenroute.records import Json, as_text
from kenroute.storage import PathLike, claim, output
from kenroute.telling import Note, OnProgress, unheard
from kenroute.textfiles import whole

TUNED = "candidates.yaml"  # marks a folder that `tune` wrote, whose tables would read as questions
_SNIFFED = 1000  # records; a file with no known one among so many is in no known format
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".eval", ".log")  # of the files that are read in a folder


def import_logs(
    logs: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    model: str | None = None,
    score: str | None = None,
    pass_mark: float | None = None,
    limit: int | None = None,
    reads_text: bool = False,
    besides: Collection[Path] = (),
    on_note: Note = unheard,
    on_progress: OnProgress = unheard,
) -> Json:
    """Join log files, or folders of them, into the question file `out`. Returns counts of what was read and left out.

    `model` names the model where a log does not. `score` is the score that grades an answer, which passes at
    `pass_mark`. `limit` keeps that many rows, as whole conversations drawn at random, the same each time. With
    `reads_text`, a .txt file may be one question a line. `besides` are paths that are not taken from a folder of logs.
    """
    if limit is not None and limit < 1:
        raise InputError(f"limit is {limit}; give 1 or more")
    given, target = paths_of(logs), Path(out)
    claim([target], reads=given)
    files = list(_files(given, {path.resolve() for path in (target, *besides)}))
    size = sum(file.stat().st_size for file in files)
    formats: Counter[str] = Counter()
    behind = 0  # bytes

    def advance(done: float, characters: int = 0) -> None:
        """Progress is in kB. Writing the rows takes about a third of the time that reading did."""
        on_progress(int((behind + done) / 1000), size * 4 // 3000 + 1)

    try:
        with closing(Joiner()) as joiner:
            for file in files:
                try:
                    found = records(file, is_logged, advance, reads_text and suffix_of(file) == ".txt")
                    formats.update(_read(found, file, joiner))
                except _Unknown as error:
                    if file in given:
                        raise InputError(f"{error}. These are read: {READ}") from None
                    if not file.name.startswith("results_"):  # lm-eval's summary, which lies beside its samples
                        joiner.leave_out("files that cannot be read", error)
                behind += file.stat().st_size
            joiner.match_batches()
            joiner.grade(score, pass_mark, on_note)
            rows = joiner.rows(model, lambda share: advance(share * size / 3))
            summary = _write(sampled(rows, limit, on_note) if limit else rows, target, joiner)
    except sqlite3.OperationalError as error:
        raise KenrouteError(f"cannot join the logs: {error}. Free space, or point TMPDIR at a larger disk") from None
    advance(size / 3 + 1000)
    for line in joiner.losses():
        on_note(line)
    return summary | {"formats": dict(formats), "skipped": dict(joiner.left_out)}


def paths_of(logs: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(one) for one in ([logs] if isinstance(logs, str | os.PathLike) else logs)]


def is_log(path: Path) -> bool:
    """Whether it is another tool's file, or a folder of them, and so no question file."""
    if not path.is_file():  # a pipe can be read only once
        return path.is_dir()
    opening = islice(records(path, is_logged), _SNIFFED)
    return any(isinstance(record, dict) and is_logged(record) for _, record in opening)


def rows_in(path: Path, on_note: Note) -> list[Row]:
    """The rows of a question file or of a log."""
    if not is_log(path):
        return read_rows(path)
    with TemporaryDirectory() as folder:
        import_logs(path, out=Path(folder, "rows.jsonl"), on_note=on_note)
        return read_rows(Path(folder, "rows.jsonl"))


class _Unknown(Exception):
    pass


def _files(given: Sequence[Path], besides: set[Path]) -> Iterator[Path]:
    for path in dict.fromkeys(given):
        if path.is_dir():
            ours = besides | {file.parent.resolve() for file in path.rglob(TUNED)}
            ours -= {path.resolve(), *path.resolve().parents}
            for file in sorted(path.rglob("*")):
                is_ours = not ours.isdisjoint([file.resolve(), *file.resolve().parents])
                is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
                if suffix_of(file) in _SUFFIXES and file.is_file() and not (is_ours or is_hidden):
                    yield file
        elif path.is_file():
            yield path
        else:
            raise InputError(f"cannot read {path}: it is no file or folder. Check the path; save a pipe to a file")


def _read(found: Iterator[Numbered], path: Path, joiner: Joiner) -> Iterator[str]:
    """Gives the records to the joiner, and yields each one's format."""
    for place, (number, record) in enumerate(chain(_opening(found, path), found), 1):
        origin = Origin(path, number, place)
        if isinstance(record, str):
            joiner.leave_out(f"rows that cannot be read ({record})", origin)
        elif kind := format_of(record):
            entries = kind.read(record, origin)
            joiner.add(
                entries if kind.is_graded or kind in (QUESTIONS, DECISIONS) else with_context(entries, record),
                str(origin),
                kind.is_graded,
            )
            yield kind.name
        else:
            joiner.leave_out("records in no known format", origin)


def _opening(found: Iterator[Numbered], path: Path) -> list[Numbered]:
    """The records up to the first that is known. Trouble before it means that the file is no log."""
    opening: list[Numbered] = []
    try:
        for number, record in islice(found, _SNIFFED):
            if isinstance(record, dict) and format_of(record):
                return [*opening, (number, record)]
            opening.append((number, record if isinstance(record, str) else {}))
    except InputError as error:
        raise _Unknown(str(error)) from None
    why = next((f" (line {number}: {record})" for number, record in opening if record), "")
    raise _Unknown(f"{path} is in no known format{why}")


def _write(rows: Iterable[Json], target: Path, joiner: Joiner) -> Json:
    models: dict[str, Counter[str]] = {}
    count = golds = 0
    with output(target) as draft, draft.open("wb") as file:
        for row in rows:
            file.write(whole(as_text(row)).encode() + b"\n")
            count, golds = count + 1, golds + ("answers" in row)
            for model, outcome in row.get("outcomes", {}).items():
                figures = models.setdefault(model, Counter(answers=0, graded=0, correct=0))
                figures.update(answers=1, graded="correct" in outcome, correct=outcome.get("correct", 0))
        if not count:
            why = "; ".join(joiner.losses()) or f"these are read: {READ}"
            raise InputError(f"the logs hold no usable call; {why}")
    return {"rows": count, "with_gold": golds, "models": {name: dict(figures) for name, figures in models.items()}}
