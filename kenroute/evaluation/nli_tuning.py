"""Light tuning of an NLI model for cut or masked text (arXiv 2510.21310). Run it with `python -m`."""

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer

from kenroute.errors import InputError, KenrouteError, known, suggest
from kenroute.models.encoders.nli import MARKERS, Nli
from kenroute.signals.encoders import DEFAULT_NLI, MASK, TRUNC, NliSpec, unmarked
from kenroute.storage import claim, output
from kenroute.textfiles import read_text

_MAX_BYTES = 2**30
_BATCH = 8
_MASKED_VARIANTS = 20
_EPOCHS = {"trunc": 2, "mask": 1}


class Labelled(NamedTuple):
    premise: str
    hypothesis: str
    label: str


def read_pairs(path: Path) -> list[Labelled]:
    pairs = []
    for number, line in enumerate(read_text(path, _MAX_BYTES).split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
                pair = Labelled(*(unmarked(row[key]).strip() for key in Labelled._fields))
            except (ValueError, TypeError, KeyError, AttributeError):
                pair = None
            if pair is None or not all(pair):
                raise InputError(
                    f"{path}, line {number}: give a JSON object with premise, hypothesis and label as text"
                )
            pairs.append(pair._replace(label=pair.label.lower()))
    if not pairs:
        raise InputError(f"{path} is empty; give one JSON object a line, with premise, hypothesis and label")
    return pairs


def corrupted(nli: Nli, pair: Labelled, marker: str, rng: random.Random) -> list[Labelled]:
    """Every proper prefix of either side, or 20 maskings of one side at uniformly drawn rates."""
    spans = [nli.pieces(text).offsets for text in pair[:2]]
    if marker == "trunc":
        changed = [(side, pair[side][:stop] + TRUNC) for side in (0, 1) for _, stop in spans[side][:-1]]
    else:
        changed = []
        for _ in range(_MASKED_VARIANTS):
            side, rate = rng.randrange(2), rng.random()
            text = pair[side]
            for start, stop in reversed(spans[side]):
                text = text[:start] + MASK + text[stop:] if rng.random() < rate else text
            changed.append((side, text))
    return [pair._replace(**{Labelled._fields[side]: text}) for side, text in changed]


def tune(
    nli: Nli,
    pairs: Sequence[Labelled],
    marker: str,
    *,
    learning_rate: float = 5e-5,
    max_steps: int | None = None,
) -> None:
    """Train the marker's embedding, the pooler and the head in place. The backbone stays frozen."""
    known(marker, "marker", MARKERS)
    if strangers := sorted({pair.label for pair in pairs} - set(nli.labels)):
        raise InputError(f"{nli.name} has no class '{strangers[0]}'; {suggest(strangers[0], nli.labels)}")
    rng = random.Random(0)
    rows = [row for pair in pairs for row in (pair, *corrupted(nli, pair, marker, rng))]
    batches = []
    for _ in range(_EPOCHS[marker]):
        rng.shuffle(rows)
        batches += [rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)]
    batches = batches[:max_steps]
    nli.add_marker(marker)
    parameters = [parameter.requires_grad_() for parameter in nli.tunable().values()]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0.01)
    for done, batch in enumerate(batches, 1):
        targets = torch.tensor([nli.labels.index(row.label) for row in batch], device=nli.device)
        loss = torch.nn.functional.cross_entropy(nli.logits([nli.row(row[:2]) for row in batch]), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if done % 50 == 0 or done == len(batches):
            print(f"step {done:,} of {len(batches):,}, loss {loss.item():.3f}", file=sys.stderr)
    nli.model.requires_grad_(False)


def main(
    pairs: Annotated[Path, typer.Argument(help="JSONL with premise, hypothesis and label.")],
    out: Annotated[Path, typer.Option(help="The file to name under a signal's nli.tuning.")],
    marker: Annotated[str, typer.Option(help="trunc, or mask for a masked model.")] = "trunc",
    model: str = DEFAULT_NLI,
    device: str = "cpu",
    learning_rate: Annotated[float, typer.Option(min=0)] = 5e-5,
    max_steps: Annotated[int | None, typer.Option(min=1)] = None,
) -> None:
    """Tune an NLI model for unfinished text."""
    try:
        claim([out], reads=[pairs], by="nli")
        given, nli = read_pairs(pairs), Nli(NliSpec(hf=model, device=device))
        tune(nli, given, marker, learning_rate=learning_rate, max_steps=max_steps)
        with output(out, "nli") as draft:
            nli.save_tuning(draft)
    except (KenrouteError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None


if __name__ == "__main__":
    typer.run(main)
