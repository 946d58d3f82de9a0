"""No command that writes loses a file, shows one to other users, or is undone by a kill."""

import copy
import itertools
import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from benchmarks.support.synthetic import make_run
from benchmarks.support.upstream import Upstream
from kenroute.evaluation import folders, nli_tuning, sweeping
from kenroute.evaluation.reports import report
from kenroute.evaluation.runs.run import Run
from tests.evaluation.logs.test_tune import PRICES, log, number, question
from tests.evaluation.test_sweep import TWO_ROUTES
from tests.retrievers.conftest import counter, embedder_folder  # noqa: F401
from tests.support.commands import kenroute
from tests.support.encoders import tiny_encoder

COMMANDS = ["tune", "sweep", "record", "calibrate", "import", "index", "init", "decide", "nli"]


@pytest.fixture(autouse=True)
def quick_plots(monkeypatch):
    monkeypatch.setattr(report, "draw", lambda found: {"frontier": b"plot"})


@pytest.fixture(autouse=True)
def one_search(monkeypatch):
    """Each test sweeps the same rows again and again, and only what is written matters here."""
    found = {}

    def once(function):
        def first_result(*given, **keys):
            if function not in found:
                found[function] = function(*given, **keys)
            return copy.deepcopy(found[function])

        return first_result

    monkeypatch.setattr(sweeping, "_cross_fitted", once(sweeping._cross_fitted))
    monkeypatch.setattr(sweeping.Scorecard, "summary", once(sweeping.Scorecard.summary))


@pytest.fixture
def server():
    with Upstream(lambda request: str(2 * number(request))) as server:
        yield server


@pytest.fixture
def command(request, tmp_path, server, write_policy, tiny, counter):  # noqa: F811
    """`run(source, out)` gives the exit status. `source` is its input, and `names` are what it writes under `out`."""
    name, source = request.param, log(tmp_path, 30)
    model = {"url": server.url, "name": "small", "price": PRICES["small"], "concurrency": 1}
    routes = [{"name": "m", "model": "m"}]

    def line(*options, into="", reads=True):
        return lambda given, out: kenroute(name, *[given][:reads], *options, out / into).code

    if name == "tune":
        (tmp_path / "prices.json").write_text(json.dumps(PRICES))
        options = ("--model", "small", "--url", server.url, "--prices", tmp_path / "prices.json", "--budget", 9)
        run, names = line(*options, "--out"), [*folders.TUNE_FILES, "run/run.json", "run/journal.jsonl", "run"]
    elif name == "record":
        source.write_text("".join(json.dumps({"question": question(n), "answer": "2"}) + "\n" for n in range(3)))
        policy = write_policy(models={"m": model}, routes=routes)
        run, names = line("--policy", policy, "--budget", 9, "--out"), ["run.json", "journal.jsonl", "arrays"]
    elif name in ("sweep", "calibrate"):
        source = make_run(tmp_path / "made", 40 if name == "calibrate" else 12, width=2, skill=3, policy=TWO_ROUTES)
        run, names = line("--match", "--out"), [*folders.REPORT_FILES, *folders.POLICY_FILES]
        if name == "calibrate":
            run, names = line("--out", into="my.profile"), ["my.profile"]
    elif name == "import":
        run, names = line("--out", into="rows.jsonl"), ["rows.jsonl"]
    elif name == "index":
        source = tmp_path / "pets.txt"
        source.write_text("Cats purr all day.\n")
        run, names = line("--out"), ["index.json", "data-0123456789ab/passages.jsonl", "data-0123456789ab/pets.txt"]
    elif name == "init":
        run, names = line("--force", "--out", into="policy.yaml", reads=False), ["policy.yaml", "default.profile"]
    elif name == "decide":
        policy = write_policy(models={"m": {"hf": tiny()}}, routes=routes)
        run, names = line("Who?", "--policy", policy, "--plot", into="map.png", reads=False), ["map.png"]
    else:
        source.write_text(json.dumps({"premise": "the dog runs", "hypothesis": "dog runs", "label": "entailment"}))
        encoder, names = str(tiny_encoder(tmp_path)), ["tuning"]

        def run(given, out):
            try:
                return nli_tuning.main(given, out / "tuning", model=encoder, max_steps=1) or 0
            except typer.Exit as stop:
                return stop.exit_code

    return SimpleNamespace(name=name, run=run, source=source, names=names)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def shown_files(folder):
    return sorted(path for path in files_in(folder) if not path.name.startswith("."))


@pytest.mark.parametrize("command", COMMANDS, indirect=True)
def test_nothing_of_the_users_is_lost(command, tmp_path, server):
    rng, out, kept = random.Random(0), tmp_path / "out", tmp_path / "kept"
    assert command.run(command.source, out) == 0
    if command.name != "init":  # a ready policy holds nobody's text
        assert not [path for path in (out, *out.rglob("*")) if path.stat().st_mode & 0o077]
    assert command.run(command.source, out) == 0
    out.rename(kept)

    reads_a_file = command.source.is_file() and command.name not in ("init", "decide")
    kinds = ["own", "symlink", "hard link", *(["input", "linked input"] if reads_a_file else [])]
    cases = [(name, kind) for name in command.names for kind in kinds]
    cases += [(str(path.relative_to(kept)), kind) for path in shown_files(kept) for kind in ("edited", "read")]
    for count, (name, kind) in enumerate(cases):
        shutil.rmtree(out, ignore_errors=True)
        if kind in ("edited", "read"):
            shutil.copytree(kept, out)
        path, source, other = out / name, command.source, tmp_path / f"other-{count}"
        path.parent.mkdir(parents=True, exist_ok=True)
        (out / ".lock").write_text("mine too")
        if kind == "edited":
            path.write_bytes(path.read_bytes() + b"\n# mine")
        elif kind == "read":
            source = path
        elif "input" in kind:
            shutil.copy(source, path)
            source = path
        else:
            other.write_text(f"mine {count}")
            {"symlink": os.symlink, "hard link": os.link}.get(kind, shutil.copy)(other, path)
        if kind == "linked input":
            source = other
            rng.choice([os.link, os.symlink])(path, source)
        if kind == "read" and not reads_a_file:
            continue
        if command.name == "index" and kind in ("edited", "read") and path.parent != out:
            continue  # its arrays are made again where they are damaged
        content, calls = path.read_bytes(), server.count

        status = command.run(source, rng.choice([out, out / ".." / "out", Path(os.path.relpath(out))]))

        if source != command.source or kind == "symlink":
            assert path.read_bytes().startswith(content) and path.is_symlink() == (kind == "symlink"), (name, kind)
        else:
            assert any(one.read_bytes().startswith(content) for one in files_in(out)), (name, kind)
        assert (out / ".lock").read_text() == "mine too"
        assert status == 0 or server.count == calls, (name, kind)


@pytest.mark.parametrize("command", ["tune", "sweep"], indirect=True)
def test_a_policy_that_init_wrote_is_the_users(command, tmp_path):
    assert kenroute("init", "--out", tmp_path / "out/policy.yaml").code == 0
    content = (tmp_path / "out/policy.yaml").read_bytes()
    assert command.run(command.source, tmp_path / "out") == 2
    assert (tmp_path / "out/policy.yaml").read_bytes() == content


@pytest.mark.parametrize("command", COMMANDS[:-2], indirect=True)
def test_a_kill_at_any_write_is_resumed(command, tmp_path, server, monkeypatch):
    """A copy of the folder, made just before and after each rename or sync, is what a kill there would leave."""
    out, states, numbers = tmp_path / "out", {}, itertools.count()

    def watched(call):
        def write(*arguments):
            result = call(*arguments)
            whole = frozenset((path, path.stat().st_size) for path in files_in(out) if path.suffix != ".tmp")
            if whole not in states:
                states[whole] = shutil.copytree(out, tmp_path / f"killed-{next(numbers)}")
            return result

        return write

    with monkeypatch.context() as patch:
        for name in ("replace", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        assert command.run(command.source, out) == 0
    paid, finished = server.count, len(shown_files(out))
    assert len(states) > 1

    for state in states.values():
        shutil.rmtree(out)
        state.rename(out)
        run = next((Run.open(folder) for folder in (out, out / "run") if (folder / "run.json").exists()), None)
        stored = sum(map(len, run.drafts.values())) if run else 0
        calls = server.count
        assert command.run(command.source, out) == 0, state
        assert server.count - calls == paid - stored
        assert len(shown_files(out)) == finished
