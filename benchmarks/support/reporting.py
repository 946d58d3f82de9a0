"""What the studies share: Markdown tables, paired intervals, and results kept row by row."""

import gzip
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest, spearmanr

from kenroute import KenrouteError, Router
from kenroute.evaluation.fitting.statistics import Bootstrap, interval
from kenroute.records import Result
from kenroute.storage import digest, write_text


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)) + "\n"


def figure(found: Mapping[str, float | None] | None, form: str = ".2f") -> str:
    if found is None or None in found.values():
        return "undefined"
    return f"{found['value']:{form}} ({found['low']:{form}} to {found['high']:{form}})"


def share(hits: np.ndarray, form: str = ".0%") -> str:
    """With Wilson's interval."""
    if not len(hits):
        return "no rows"
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return figure({"value": hits.mean(), "low": low, "high": high}, form)


def resampled(statistic: Callable[[np.ndarray], float], groups: np.ndarray) -> dict[str, float | None]:
    """`statistic` gets each row's weight in a bootstrap draw."""
    return interval(np.array([statistic(weights) for weights in Bootstrap(groups).weights]))


def mean(values: np.ndarray, groups: np.ndarray, form: str = ".2f") -> str:
    return figure(interval(Bootstrap(groups).means(values)), form)


def correlation(ours: ArrayLike, theirs: np.ndarray, form: str) -> str:
    """Spearman's, on the rows that have both."""

    def weighted(weights: np.ndarray) -> float:
        drawn = [np.repeat(side, weights.astype(int)) for side in (ours, theirs)]
        return spearmanr(*drawn, nan_policy="omit").statistic

    return figure(resampled(weighted, np.arange(len(theirs))), form)


def difference(metric: Callable, truth: np.ndarray, ours: np.ndarray, theirs: np.ndarray, groups: np.ndarray) -> str:
    """Of a scikit-learn metric between two scores of the same rows."""

    def gap(weights: np.ndarray) -> float:
        if len(set(truth[weights > 0])) < 2:
            return np.nan
        return metric(truth, ours, sample_weight=weights) - metric(truth, theirs, sample_weight=weights)

    return figure(resampled(gap, groups), "+.3f")


def read_jsonl(path: Path) -> list[dict]:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def write_jsonl(path: Path, rows: Iterable[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def ask_all(router: Router, rows: Sequence[dict]) -> list[Result]:
    """A row that fails stops the study, since its figures would hide the gap."""
    results = router.ask_many([row["question"] for row in rows])
    for result in results:
        if isinstance(result, KenrouteError):
            raise result
    return results


def kept(
    folder: Path, setting: object, rows: Sequence[dict], compute: Callable[[list[dict]], list], batch: int
) -> list:
    """`compute` on the rows, a batch at a time. Results are kept by setting and row, so a stopped study resumes."""
    path = folder / f"{digest(setting)}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    todo = [row for row in rows if digest(row) not in known]
    for start in range(0, len(todo), batch):
        some = todo[start : start + batch]
        known.update(zip(map(digest, some), compute(some), strict=True))
        write_text(path, json.dumps(known))
        print(f"{start + len(some)} of {len(todo)} rows", file=sys.stderr)
    return [known[digest(row)] for row in rows]
