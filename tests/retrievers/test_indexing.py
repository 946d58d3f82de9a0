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
from kenroute.models.loading import compute
from kenroute.retrievers.index import IndexRetriever, describe_index
from kenroute.retrievers.store import building, vectors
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
        compute.run = lambda work, *_: work()  # a forked process has no compute thread
        vectors.USE_FAISS = False  # nor FAISS's threads, for which it would wait for ever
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
        ([tmp_path / "empty"], out, {"replace": True}, "no text to index.*unchanged"),
        ([docs], docs, {}, "not an index"),
        ([docs], docs / "bees.txt", {}, "cannot write"),
        ([docs], out, {"chunk_tokens": 500}, "give 8 to 62"),
        ([docs], out, {"chunk_tokens": 20, "overlap_tokens": 11}, "give 0 to 10"),
    ]:
        with pytest.raises(InputError, match=why):
            build_index(paths, target, **options)
    assert describe_index(out) == before and len(list(docs.iterdir())) == 3


THAI = "แมวชอบนอนตอนกลางวัน"


def test_another_script_brings_the_multilingual_embedder(docs, out, embedder_folder, tmp_path, monkeypatch):
    other = shutil.copytree(embedder_folder, tmp_path / "multilingual")
    monkeypatch.setattr(building, "MULTILINGUAL", str(other))
    (docs / "long.txt").write_text("Cats purr all day. " * 9 + "\n\nThai\n====\n" + THAI)
    assert not build_index([docs], out).warnings and describe_index(out).embedder != str(other)
    (docs / "thai.txt").write_text(THAI)
    report = build_index([docs], out)
    assert describe_index(out).embedder == str(other) and "docs/thai.txt" in report.warnings[0]
    assert THAI in texts(out) and not build_index([docs], out).changed


def test_another_script_stops_the_run_where_that_embedder_cannot_be_had(docs, out, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "MULTILINGUAL", str(tmp_path / "absent"))
    (docs / "thai.txt").write_text(THAI)
    with pytest.raises(KenrouteError, match="docs/thai.txt is in a script .* --embedder"):
        build_index([docs], out)
    assert len(texts(out)) == 3 and len(list(out.glob("data-*"))) == 1


def test_encoded_data_is_not_another_script(docs, out):
    (docs / "key.txt").write_text("QUJD" * 1000)
    report = build_index([docs], out)
    assert (report.passages, report.warnings) == (3, ()) and report.skipped[0][0].startswith("docs/key.txt, QUJD")


def test_a_named_embedder_stays_with_a_warning(docs, out, counter):
    (docs / "thai.txt").write_text(THAI)
    report = build_index([docs], out, embedder=counter.name)
    assert report.passages == 4
    assert "docs/thai.txt" in report.warnings[0] and "multilingual" in report.warnings[0]


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "sky.txt").write_text("The sky is blue.")
    return tmp_path / "notes"


def test_another_folder_is_added_and_only_replace_drops_one(docs, out, notes):
    assert build_index([notes], out).embedded == 1 and len(texts(out)) == 4
    shutil.rmtree(docs)
    with pytest.raises(InputError, match="docs, which is not there now.*--replace"):
        build_index([notes], out)
    assert len(texts(out)) == 4
    build_index([notes], out, replace=True)
    assert texts(out) == {"The sky is blue."}


def test_an_older_index_reads_its_files_again_and_drops_no_folder(docs, tmp_path, notes, monkeypatch):
    out = tmp_path / "old"
    with monkeypatch.context() as patch:
        patch.setattr(building, "READERS_VERSION", 0)
        patch.setattr(building.folders, "stored_paths", lambda *args: ())
        build_index([docs], out)
    for receipt in list(out.rglob("*.kenroute")):
        receipt.unlink()
    with pytest.raises(InputError, match="holds docs.*--replace"):
        build_index([notes], out)
    assert build_index([docs], out).changed and len(list(out.glob("data-*"))) == 1
    monkeypatch.setattr(building, "READERS_VERSION", 0)
    assert build_index([docs], out).changed


def test_only_unchanged_files_of_its_own_are_deleted(docs, out):
    data = out / describe_index(out).data
    (out / "data-0123456789ab").mkdir()
    mine = [data / "notes.txt", data / "keywords" / "vocab.index.json", out / "data-0123456789ab" / "passages.jsonl"]
    for path in mine:
        path.write_text("mine")
    build_index([docs, data / "passages.jsonl"], out)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert (data / "passages.jsonl").exists() and not (data / "vectors.npy").exists()
    with (out / "index.json").open("a") as manifest:
        manifest.write("\n")
    with pytest.raises(InputError, match="was changed"):
        build_index([docs], out, replace=True)


def test_an_interrupted_run_keeps_its_embeddings(docs, tmp_path, out):
    def stop(done, total):
        raise KeyboardInterrupt

    (docs / "many.csv").write_text("cats,dogs\n" + "".join(f"{n},{n}\n" for n in range(600)))
    with pytest.raises(KeyboardInterrupt):
        build_index([docs], tmp_path / "new", on_progress=stop)
    [journal] = (tmp_path / "new").glob(".embedded-*")
    journal.write_bytes(journal.read_bytes()[:-5])
    assert build_index([docs], tmp_path / "new").embedded == 603 - 511 and not journal.exists()
    build_index([docs], out)
    resumed, whole = ((path / describe_index(path).data / "vectors.npy").read_bytes() for path in (journal.parent, out))
    assert resumed == whole


def test_an_index_is_its_owners_alone(docs, out, tmp_path, monkeypatch):
    monkeypatch.setenv("KENROUTE_CACHE", str(tmp_path / "cache"))
    cached_index([docs])
    paths = [out, *out.rglob("*"), *(tmp_path / "cache").rglob("*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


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
    (docs / "binary.txt").write_bytes(b"\x7fELF\0\0")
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
