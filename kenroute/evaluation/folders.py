"""The files that `sweep` and `tune` write into their folder, and making sure that none takes a user's place."""

import json
from collections.abc import Sequence
from pathlib import Path

from kenroute.errors import InputError
from kenroute.storage import PathLike, adopt, claim, make_private, was_written, writer_of
from kenroute.telling import Note

POLICY, PROFILE, FIGURES = "policy.yaml", "policy.profile", "sweep.json"
ROWS, CANDIDATES, RUN = "imported.jsonl", "candidates.yaml", "run"
SWEEP = "sweep"  # signs the files of both commands
POLICY_HEADER = "Written by `kenroute sweep`"
CANDIDATES_HEADER = "The candidates that `kenroute tune` compared."

_PLOTS = ("frontier", "actions", "latency", "risk_coverage", "reliability")
_TABLES = ("frontier", "policies", "signals", "mistakes", "worse")
REPORT_FILES = (*(f"{name}.png" for name in _PLOTS), *(f"{name}.csv" for name in _TABLES), "report.html", FIGURES)
POLICY_FILES = (PROFILE, "predictions.csv", POLICY)
TUNE_FILES = (ROWS, *REPORT_FILES, *POLICY_FILES, CANDIDATES)


def claim_folder(folder: Path, names: Sequence[str], reads: Sequence[PathLike | None], note: Note) -> None:
    """Refuse a folder in which one of these names is taken. An edited policy is left for `edits` to judge."""
    unsigned = _from_before_receipts(folder)
    policy = folder / POLICY
    if POLICY in names and policy.is_file() and not (writer_of(policy) == SWEEP or policy in unsigned):
        raise InputError(f"{folder} holds a {POLICY} of your own, which would be replaced; name another folder")
    for name in names:
        claim([folder / name], reads, spared=[policy, *unsigned], by=_writer(name))
    for path in unsigned:
        make_private(path)
        adopt(path, _writer(path.name))
    if unsigned:
        note(f"an earlier kenroute wrote {folder}; each of its files is kept as NAME.1.bak, in case you edited it")


def _writer(name: str) -> str:
    return "" if name == ROWS else SWEEP  # `import` writes the rows


def _from_before_receipts(folder: Path) -> list[Path]:
    """What an earlier kenroute wrote here. The files that show it come last, so that a kill leaves them to do so."""
    figures = _unsigned_figures(folder / FIGURES)
    names: list[str] = []
    if figures:
        names += [*(POLICY_FILES if figures["policy"] else ()), *REPORT_FILES]
    if _opens_with(folder / CANDIDATES, CANDIDATES_HEADER):
        # A `tune` that was killed in its report has a policy and no figures.
        was_killed = not figures and _opens_with(folder / POLICY, POLICY_HEADER)
        names += [*REPORT_FILES, *POLICY_FILES] if was_killed else []
        names += [ROWS, CANDIDATES]
    paths = [folder / name for name in names]
    return [path for path in paths if path.is_file() and not path.is_symlink() and not was_written(path)]


def _unsigned_figures(path: Path) -> dict[str, object]:
    if was_written(path) or not path.is_file():
        return {}
    try:
        found = json.loads(path.read_bytes())
        return found if found.keys() >= {"verdict", "held_out", "policy"} else {}
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}


def _opens_with(path: Path, header: str) -> bool:
    if was_written(path) or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(200).startswith(f"# {header}".encode())
