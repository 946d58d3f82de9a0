import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from kenroute.cli.index import index
from kenroute.errors import InputError, KenrouteError
from kenroute.models.runtime import compute
from kenroute.retrievers.index import IndexRetriever, describe_index
from kenroute.retrievers.store import building
from kenroute.retrievers.store.building import build_index, cached_index
from kenroute.storage import sole_writer

pytestmark = pytest.mark.usefixtures("counter")


@pytest.fixture
def out(docs, tmp_path, counter):
    build_index([docs], tmp_path / "out")
    return tmp_path / "out"


def texts(path):
    return {passage.text for passage in IndexRetriever(path).search(["cats"], 100)[0].passages}


def test_an_update_embeds_only_what_changed_and_old_passages_vanish(docs, out):
    (docs / "bees.txt").unlink()
    (docs / "pets.md").write_text("# Pets\n\nDogs bark all day.\n")
    (docs / "owls.txt").rename(docs / "birds.txt")
    seen = []
    report = build_index([docs], out, on_progress=lambda *step: seen.append(step))
    assert (report.files, report.passages, report.embedded, report.removed, seen) == (2, 2, 1, 2, [(1, 1)])
    assert texts(out) == {"Dogs bark all day.", "Owls hoot at night."}
    [best] = IndexRetriever(out).search(["at night owls hoot."], 1)[0].passages
    assert (best.source, best.score) == ("docs/birds.txt", pytest.approx(1))
    assert len(list(out.glob("data-*"))) == 1


def test_settings_are_kept_and_another_embedder_starts_afresh(docs, out, embedder_folder, tmp_path):
    build_index([docs], out, chunk_tokens=20, overlap_tokens=5)
    other = shutil.copytree(embedder_folder, tmp_path / "other")
    assert build_index([docs], out, embedder=str(other)).embedded == 3
    build_index([docs], out)
    info = describe_index(out)
    assert (info.embedder, info.chunk_tokens, info.overlap_tokens) == (str(other), 20, 5)


def test_the_fingerprint_follows_content_and_not_place(docs, out, tmp_path):
    moved = shutil.copytree(docs, tmp_path / "elsewhere" / "notes")
    build_index([moved], moved / "index")
    assert describe_index(moved / "index").fingerprint == describe_index(out).fingerprint
    (moved / "bees.txt").write_text("Bees bark.")
    assert build_index([moved], moved / "index").passages == 3
    assert describe_index(moved / "index").fingerprint != describe_index(out).fingerprint


def test_a_full_disk_leaves_the_earlier_index(docs, out, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = texts(out)
    (docs / "bees.txt").write_text("Bees bark.")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KenrouteError, match="No space left"):
        build_index([docs], out)
    assert texts(out) == before and len(list(out.glob("data-*"))) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_writer_leaves_the_earlier_index_and_no_lock(docs, out):
    def die():
        compute.run = lambda work: work()  # a forked process has no compute thread
        building.write_manifest = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        build_index([docs], out)

    before = texts(out)
    (docs / "bees.txt").unlink()
    child = multiprocessing.get_context("fork").Process(target=die, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert texts(out) == before and len(list(out.glob("data-*"))) == 2
    build_index([docs], out)
    assert texts(out) == before - {"Bees hum."} and len(list(out.glob("data-*"))) == 1


def test_a_second_writer_is_refused(docs, out):
    with sole_writer(out), pytest.raises(KenrouteError, match="another process"):
        build_index([docs], out)


def test_an_open_index_outlives_its_replacement(docs, out):
    retriever = IndexRetriever(out)
    retriever.load()
    (docs / "bees.txt").unlink()
    build_index([docs], out)
    assert retriever.search(["bees"], 1)[0].passages[0].text == "Bees hum."


def test_bad_requests_change_nothing(docs, out, tmp_path):
    (tmp_path / "empty").mkdir()
    before = describe_index(out)
    for paths, target, options, why in [
        ([tmp_path / "absent"], out, {}, "does not exist"),
        ([tmp_path / "empty"], out, {}, "no text to index.*unchanged"),
        ([docs], docs, {}, "not an index"),
        ([docs], docs / "bees.txt", {}, "cannot write"),
        ([docs], out, {"chunk_tokens": 500}, "give 8 to 62"),
        ([docs], out, {"chunk_tokens": 20, "overlap_tokens": 11}, "give 0 to 10"),
    ]:
        with pytest.raises(InputError, match=why):
            build_index(paths, target, **options)
    assert describe_index(out) == before and len(list(docs.iterdir())) == 3


def test_text_that_the_embedder_cannot_read_is_left_out_with_a_warning(docs, out):
    (docs / "thai.txt").write_text("แมวชอบนอนตอนกลางวัน")
    report = build_index([docs], out)
    assert report.passages == 3
    assert "docs/thai.txt" in report.warnings[0] and "multilingual" in report.warnings[0]


@pytest.mark.parametrize("name", ["vectors.npy", "passages.jsonl", "offsets.npy"])
def test_damage_is_named_and_indexing_again_mends_it(docs, out, name):
    path = out / describe_index(out).data / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        texts(out)
    build_index([docs], out)
    assert len(texts(out)) == 3


def test_a_missing_newer_or_altered_manifest_is_refused(docs, out):
    with pytest.raises(InputError, match="kenroute index"):
        describe_index(docs)
    manifest = json.loads((out / "index.json").read_text())
    for change, why in [({"version": 3}, "format version 3"), ({"data": "../docs"}, "damaged")]:
        (out / "index.json").write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=why):
            build_index([docs], out)


def test_the_cached_index_reads_nothing_until_a_file_changes(docs, out, tmp_path, monkeypatch):
    monkeypatch.setenv("KENROUTE_CACHE", str(tmp_path / "cache"))
    (docs / "logo.png").write_bytes(b"\x89")
    path, first = cached_index([docs])
    assert path.is_relative_to(tmp_path / "cache") and first.embedded == 3
    with monkeypatch.context() as patch:
        patch.setattr(building, "read_sections", None)
        again, second = cached_index([docs])
    assert (again, second.embedded, second.skipped) == (path, 0, first.skipped)
    (docs / "bees.txt").write_text("Bees bark.")
    assert cached_index([docs])[1].embedded == 1
    assert cached_index([out])[0] == out


def test_the_command_names_each_skipped_file(docs, tmp_path):
    (docs / "binary.txt").write_bytes(b"\0\1")
    app = typer.Typer()
    app.command()(index)
    result = CliRunner().invoke(app, [str(docs), "--out", str(tmp_path / "new"), "--chunk-tokens", "30"])
    assert "3 passages from 3 files (3 embedded, 0 removed, 1 skipped)" in result.stdout
    assert "skipped docs/binary.txt: it is binary" in result.stderr


def test_describing_an_index_loads_nothing_heavy(out):
    code = (
        "import sys; from kenroute.retrievers.manifest import describe_index; import kenroute.cli.index;"
        "print(describe_index(sys.argv[1]).passages, {'torch', 'faiss', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, out], text=True).strip() == "3 set()"
