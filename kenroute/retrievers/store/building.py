"""Building and updating an index. New data is written beside the old, and one rename of the manifest swaps them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kenroute.errors import InputError, KenrouteError, ModelError
from kenroute.models.encoders.embedder import (
    DEFAULT_EMBEDDER,
    MAX_UNKNOWN,
    MULTILINGUAL,
    Embedder,
    load_embedder,
    usual_prefixes,
)
from kenroute.records import Passage
from kenroute.retrievers import coverage
from kenroute.retrievers.documents.chunking import chunk, embedded_text
from kenroute.retrievers.documents.readers import KINDS, READERS_VERSION, find_files, read_sections
from kenroute.retrievers.manifest import VERSION, IndexInfo, describe_index, is_index, write_manifest
from kenroute.retrievers.store import folders
from kenroute.retrievers.store.embedding import Embedding, Progress
from kenroute.retrievers.store.keywords import KeywordSearch
from kenroute.retrievers.store.passages import StoredPassages, write_passages
from kenroute.retrievers.store.vectors import VectorSearch, write_vectors
from kenroute.storage import PRIVATE, cache_folder, digest, make_folder, sole_writer

DEFAULT_CHUNK_TOKENS = 64
MIN_CHUNK_TOKENS = 8
_ENDLESS = 2000  # characters of one unknown word, which counts as a token and would fill a prompt
_FOREIGN_LETTERS = 200  # in a file, or a fifth of it. Fewer are a name or a list of languages


@dataclass(frozen=True)
class IndexReport:
    files: int  # that gave passages
    passages: int
    embedded: int  # in this run; the others kept their vectors
    removed: int
    skipped: tuple[tuple[str, str], ...]  # (a file or a part of one, the reason)
    warnings: tuple[str, ...]
    changed: bool = True  # False if the index was up to date, so that no file was read

    def news(self) -> list[str]:
        """The notes, unless they were already told when the index was built."""
        return self.notes() if self.changed else []

    def notes(self) -> list[str]:
        """A line for each thing that the user should hear of."""
        return [f"skipped {name}: {why}" for name, why in self.skipped] + [f"warning: {w}" for w in self.warnings]


@dataclass
class _Reading:
    """The documents' passages, and what was noticed on the way."""

    model: Embedder
    size: int
    overlap: int
    skipped: list[tuple[str, str]]
    may_switch: bool  # to the multilingual embedder, since the user named none
    sources: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def passages(self, files: list[tuple[str, Path]]) -> Iterator[tuple[int, Passage]]:
        for source, path in files:
            length = unknown = 0
            for section in read_sections(path, source, lambda *skip: self.skipped.append(skip)):
                for passage in chunk(section, self.model, self.size, self.overlap):
                    length += len(passage.text)
                    if self.model.unknown_share([passage.text])[0] > MAX_UNKNOWN:
                        if passage.text.isascii() and len(passage.text) > _ENDLESS:
                            self.skipped.append((f"{source}, {passage.text[:20]}…", "it is encoded data, not words"))
                            continue
                        unknown += sum(letter.isalpha() and not letter.isascii() for letter in passage.text)
                    self.sources.add(source)
                    key = hashlib.blake2b(embedded_text(passage, self.model).encode(), digest_size=8).digest()
                    yield int.from_bytes(key), passage
            if unknown > min(_FOREIGN_LETTERS, length / 5):
                if self.may_switch:
                    raise _OtherScript(f"{source} is in a script that {self.model.name} cannot read")
                self.warnings.append(self.model.unreadable(source))


class _OtherScript(Exception):
    pass


def build_index(
    paths: Sequence[Path],
    out: Path,
    *,
    embedder: str | None = None,
    chunk_tokens: int | None = None,
    overlap_tokens: int | None = None,
    query_prefix: str | None = None,
    passage_prefix: str | None = None,
    replace: bool = False,
    on_progress: Progress | None = None,
) -> IndexReport:
    """Add `paths` to the index `out`, and update all that it holds. None keeps its setting, else the default."""
    out, paths = Path(out), [Path(path) for path in paths]
    files, skipped = _find(paths, out)
    folders.check_folder(out)
    with sole_writer(out):
        old = describe_index(out) if is_index(out) else None
        if old and not replace:
            if earlier := folders.earlier_paths(paths, out, old):
                paths += earlier
                files, skipped = _find(paths, out)
            elif not old.paths:
                _check_sources(out, old, files)

        def build(name: str | None, *warnings: str) -> IndexReport:
            model, prefixes = _embedder(name, query_prefix, passage_prefix, old)
            size, overlap = _sizes(chunk_tokens, overlap_tokens, old, model)
            may_switch = name is None and model.name == DEFAULT_EMBEDDER
            reading = _Reading(model, size, overlap, [*skipped], may_switch, warnings=[*warnings])
            return _build(paths, files, out, old, reading, prefixes, on_progress)

        try:
            try:
                return build(embedder)
            except _OtherScript as why:
                try:
                    return build(MULTILINGUAL, f"{why}, so the index uses {MULTILINGUAL}")
                except ModelError as error:
                    raise ModelError(f"{why}, and {error}; or name an --embedder that reads it") from error
        except OSError as error:
            raise KenrouteError(
                f"cannot write {out}: {error.strerror or error}. Free space or choose another"
            ) from error
        finally:
            folders.clear(out, describe_index(out) if is_index(out) else None, paths)


def _build(
    paths: list[Path],
    files: list[tuple[str, Path]],
    out: Path,
    old: IndexInfo | None,
    reading: _Reading,
    prefixes: tuple[str | None, str | None],
    on_progress: Progress | None,
) -> IndexReport:
    model, roots = reading.model, folders.stored_paths(paths, out)
    settings = [VERSION, READERS_VERSION, model.name, model.revision, prefixes, reading.size, reading.overlap]
    stamp = digest([settings, roots, reading.skipped, [(source, _stat(path)) for source, path in files]])
    folders.clear(out, old, paths)
    earlier = _earlier(out, old)
    if old and earlier and old.stamp == stamp and _has_keywords(out / old.data):
        return _unchanged(old)
    folder = folders.new_data(out, old, paths)
    keys = write_passages(folder, reading.passages(files))
    skipped, warnings = tuple(reading.skipped), tuple(reading.warnings)
    if not len(keys):
        raise _nothing(paths, old, IndexReport(0, 0, 0, 0, skipped, warnings))
    embedding = (model.name, model.revision, model.dimension, prefixes[1])
    same = old and (old.embedder, old.revision, old.dimension, old.passage_prefix) == embedding
    vectors = Embedding(model, keys, earlier if same else None, out / f".embedded-{digest(embedding)}")
    probes = write_vectors(folder, vectors.blocks(StoredPassages(folder), on_progress), len(keys), model.dimension)
    KeywordSearch.build(StoredPassages(folder)).save(folder)
    content = hashlib.sha256(np.sort(keys).astype("<u8").tobytes()).hexdigest()
    info = IndexInfo(
        embedder=model.name,
        revision=model.revision,
        dimension=model.dimension,
        passages=len(keys),
        chunk_tokens=reading.size,
        overlap_tokens=reading.overlap,
        fingerprint=digest([model.revision or Path(model.name).name, content, *filter(None, prefixes)]),
        data=folder.name,
        probes=probes,
        stamp=stamp,
        files=len(reading.sources),
        skipped=skipped,
        warnings=warnings,
        query_prefix=prefixes[0],
        passage_prefix=prefixes[1],
        unrelated_cosine=coverage.unrelated_cosine(model, VectorSearch(folder, probes).search),
        paths=roots,
    )
    folders.seal(folder)
    write_manifest(out, info)
    for journal in out.glob(".embedded-" + "[0-9a-f]" * 16):
        journal.unlink()
    removed = int((~np.isin(earlier[0], keys)).sum()) if earlier else 0
    return IndexReport(info.files, info.passages, vectors.missing, removed, skipped, warnings)


def cached_index(paths: Sequence[Path], on_progress: Progress | None = None) -> tuple[Path, IndexReport]:
    """An up-to-date index of `paths` in the user's cache. A path that is already an index is returned as it is."""
    from filelock import FileLock

    paths = [Path(path) for path in paths]
    if indexes := [path for path in paths if is_index(path)]:
        if len(paths) > 1:
            raise InputError(f"{indexes[0]} is an index; give it alone, or give only documents")
        return paths[0], _unchanged(describe_index(paths[0]))
    out = cache_folder() / "indexes" / digest(sorted({os.path.abspath(path) for path in paths}))
    try:
        make_folder(out.parent)
        # Two questions at once take turns, as neither asked to write.
        with FileLock(out.with_suffix(".turn"), mode=PRIVATE):
            return out, build_index(paths, out, replace=True, on_progress=on_progress)
    except OSError as error:
        raise KenrouteError(f"cannot write {out.parent}: {error.strerror}. Set KENROUTE_CACHE to a folder") from error


def _find(paths: Sequence[Path], out: Path) -> tuple[list[tuple[str, Path]], list[tuple[str, str]]]:
    skipped: list[tuple[str, str]] = []
    return find_files(paths, out, lambda *skip: skipped.append(skip)), skipped


def _check_sources(out: Path, old: IndexInfo, files: list[tuple[str, Path]]) -> None:
    """An index that does not list its paths must find some file again in each folder that it cites."""
    held: set[str] = set()
    with suppress(OSError, ValueError, EOFError, TypeError):  # a damaged one has nothing to lose
        held = {passage.source for passage in StoredPassages(out / old.data)}
    found = {source.split("/")[0] for source, _ in files if source in held}
    if lost := {source.split("/")[0] for source in held} - found:
        raise folders.would_drop(out, min(lost))


def _unchanged(info: IndexInfo) -> IndexReport:
    return IndexReport(info.files, info.passages, 0, 0, info.skipped, info.warnings, changed=False)


def _embedder(
    name: str | None, query_prefix: str | None, passage_prefix: str | None, old: IndexInfo | None
) -> tuple[Embedder, tuple[str | None, str | None]]:
    name = name or (old.embedder if old else DEFAULT_EMBEDDER)
    revision, (query, passage) = None, usual_prefixes(name)
    if old and old.embedder in (name, os.path.realpath(name)):
        revision, query, passage = old.revision, old.query_prefix, old.passage_prefix
    prefixes = (query if query_prefix is None else query_prefix, passage if passage_prefix is None else passage_prefix)
    return load_embedder(name, revision, *prefixes), prefixes


def _has_keywords(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError, EOFError, LookupError):
        return KeywordSearch.open(folder).count > 0
    return False


def _sizes(size: int | None, overlap: int | None, old: IndexInfo | None, model: Embedder) -> tuple[int, int]:
    if size is None:
        size = min(old.chunk_tokens if old else DEFAULT_CHUNK_TOKENS, model.room)
    if overlap is None:
        overlap = old.overlap_tokens if old else 0
    if not MIN_CHUNK_TOKENS <= size <= model.room:
        raise InputError(
            f"--chunk-tokens is {size}; give {MIN_CHUNK_TOKENS} to {model.room}, the most {model.name} reads"
        )
    if not 0 <= overlap <= size // 2:
        raise InputError(f"--overlap-tokens is {overlap}; give 0 to {size // 2}, which is half of --chunk-tokens")
    return size, overlap


def _stat(path: Path) -> tuple[int, ...]:
    with suppress(OSError):  # reading the file will report it
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def _earlier(out: Path, old: IndexInfo | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The index's keys and vectors. Damaged ones are not reused, so indexing again repairs them."""
    if old:
        with suppress(OSError, ValueError, EOFError):
            keys, vectors = (np.load(out / old.data / name, mmap_mode="r") for name in ("keys.npy", "vectors.npy"))
            if len(keys) == len(vectors) == len(StoredPassages(out / old.data)):
                return keys, vectors
    return None


def _nothing(paths: Sequence[Path], old: IndexInfo | None, report: IndexReport) -> InputError:
    notes = report.notes()
    lines = [
        f"there is no text to index in {', '.join(map(str, paths))}; give {KINDS} files"
        + (". The earlier index is unchanged" if old else ""),
        *notes[:20],
    ]
    if len(notes) > 20:
        lines.append(f"and {len(notes) - 20:,} more")
    return InputError("\n".join(lines))
