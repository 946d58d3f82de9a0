"""Building and updating an index. New data is written beside the old, and one rename of the manifest swaps them."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kenroute.errors import InputError, KenrouteError
from kenroute.models.encoders.embedder import DEFAULT_EMBEDDER, MAX_UNKNOWN, Embedder, load_embedder, usual_prefixes
from kenroute.records import Passage
from kenroute.retrievers import coverage
from kenroute.retrievers.documents.chunking import chunk, embedded_text
from kenroute.retrievers.documents.readers import KINDS, find_files, read_sections
from kenroute.retrievers.documents.sections import Skip
from kenroute.retrievers.manifest import (
    DATA_FOLDER,
    MANIFEST,
    VERSION,
    IndexInfo,
    describe_index,
    is_index,
    write_manifest,
)
from kenroute.retrievers.store.keywords import KeywordSearch
from kenroute.retrievers.store.passages import StoredPassages, write_passages
from kenroute.retrievers.store.vectors import VectorSearch, write_vectors
from kenroute.storage import digest, sole_writer
from kenroute.textfiles import counted

DEFAULT_CHUNK_TOKENS = 64
MIN_CHUNK_TOKENS = 8
_BLOCK = 512  # passages sorted by length and embedded together
Progress = Callable[[int, int], None]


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


def build_index(
    paths: Sequence[Path],
    out: Path,
    *,
    embedder: str | None = None,
    chunk_tokens: int | None = None,
    overlap_tokens: int | None = None,
    query_prefix: str | None = None,
    passage_prefix: str | None = None,
    on_progress: Progress | None = None,
) -> IndexReport:
    """Make `out` hold the documents under `paths` and no others. None keeps the index's setting, else the default."""
    out, skipped = Path(out), list[tuple[str, str]]()
    files = find_files([Path(path) for path in paths], out, lambda *skip: skipped.append(skip))
    _check_folder(out)
    with sole_writer(out):
        old = describe_index(out) if is_index(out) else None
        model, prefixes = _embedder(embedder, query_prefix, passage_prefix, old)
        size, overlap = _sizes(chunk_tokens, overlap_tokens, old, model)
        settings = [VERSION, model.name, model.revision, prefixes, size, overlap]
        stamp = digest([settings, skipped, [(source, _stat(path)) for source, path in files]])
        _clear(out, old)
        earlier = _earlier(out, old)
        if old and earlier and old.stamp == stamp and _has_keywords(out / old.data):
            return _unchanged(old)
        folder = out / f"data-{uuid.uuid4().hex[:12]}"
        try:
            folder.mkdir()
            sources, unread = set[str](), dict[str, int]()
            read = _read(files, model, size, overlap, sources, unread, lambda *skip: skipped.append(skip))
            keys = write_passages(folder, read)
            warnings = tuple(
                model.unreadable(f"{source} ({counted(count, 'passage')} left out)") for source, count in unread.items()
            )
            if not len(keys):
                raise _nothing(paths, old, IndexReport(0, 0, 0, 0, tuple(skipped), warnings))
            same = old and (old.embedder, old.revision, old.dimension) == (model.name, model.revision, model.dimension)
            same = same and old and old.passage_prefix == prefixes[1]
            old_keys, old_vectors = earlier if earlier and same else (keys[:0], np.empty((0, model.dimension)))
            rows = _rows_in(old_keys, keys)
            blocks = _vectors(StoredPassages(folder), rows, old_vectors, model, on_progress)
            probes = write_vectors(folder, blocks, len(keys), model.dimension)
            KeywordSearch.build(StoredPassages(folder)).save(folder)
            unrelated = coverage.unrelated_cosine(model, VectorSearch(folder, probes).search)
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            content = hashlib.sha256(np.sort(keys).astype("<u8").tobytes()).hexdigest()
            info = IndexInfo(
                embedder=model.name,
                revision=model.revision,
                dimension=model.dimension,
                passages=len(keys),
                chunk_tokens=size,
                overlap_tokens=overlap,
                fingerprint=digest([model.revision or Path(model.name).name, content, *filter(None, prefixes)]),
                data=folder.name,
                probes=probes,
                stamp=stamp,
                files=len(sources),
                skipped=tuple(skipped),
                warnings=warnings,
                query_prefix=prefixes[0],
                passage_prefix=prefixes[1],
                unrelated_cosine=unrelated,
            )
            write_manifest(out, info)
        except OSError as error:
            raise KenrouteError(
                f"cannot write {out}: {error.strerror or error}. Free space or choose another"
            ) from error
        finally:
            _clear(out, describe_index(out) if is_index(out) else None)
    removed = int((~np.isin(earlier[0], keys)).sum()) if earlier else 0
    return IndexReport(info.files, info.passages, int((rows < 0).sum()), removed, info.skipped, warnings)


def cached_index(paths: Sequence[Path], on_progress: Progress | None = None) -> tuple[Path, IndexReport]:
    """An up-to-date index of `paths` in the user's cache. A path that is already an index is returned as it is."""
    from filelock import FileLock

    paths = [Path(path) for path in paths]
    if indexes := [path for path in paths if is_index(path)]:
        if len(paths) > 1:
            raise InputError(f"{indexes[0]} is an index; give it alone, or give only documents")
        return paths[0], _unchanged(describe_index(paths[0]))
    cache = os.environ.get("KENROUTE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kenroute"
    out = Path(cache).expanduser() / "indexes" / digest(sorted({os.path.abspath(path) for path in paths}))
    try:
        out.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds the user's documents
        with FileLock(out.with_suffix(".turn")):  # two questions at once take turns, as neither asked to write
            return out, build_index(paths, out, on_progress=on_progress)
    except OSError as error:
        raise KenrouteError(f"cannot write {out.parent}: {error.strerror}. Set KENROUTE_CACHE to a folder") from error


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


def _check_folder(out: Path) -> None:
    if os.path.exists(out) and not is_index(out):
        try:
            others = [name for name in os.listdir(out) if not name.startswith(".") and not DATA_FOLDER.fullmatch(name)]
        except OSError as error:
            raise InputError(f"cannot write to {out}: {error.strerror}. Choose another folder") from None
        if others:
            raise InputError(f"{out} is not an index and holds other files, such as {others[0]}; choose a new folder")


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


def _clear(out: Path, keep: IndexInfo | None) -> None:
    """Remove replaced data, and whatever a killed writer left."""
    for path in out.iterdir():
        if DATA_FOLDER.fullmatch(path.name) and not (keep and path.name == keep.data):
            shutil.rmtree(path, ignore_errors=True)
        elif path.match(f".{MANIFEST}.*.tmp"):
            path.unlink(missing_ok=True)


def _earlier(out: Path, old: IndexInfo | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The index's keys and vectors. Damaged ones are not reused, so indexing again repairs them."""
    if old:
        with suppress(OSError, ValueError, EOFError):
            keys, vectors = (np.load(out / old.data / name, mmap_mode="r") for name in ("keys.npy", "vectors.npy"))
            if len(keys) == len(vectors) == len(StoredPassages(out / old.data)):
                return keys, vectors
    return None


def _read(
    files: list[tuple[str, Path]],
    model: Embedder,
    size: int,
    overlap: int,
    sources: set[str],
    unread: dict[str, int],
    skip: Skip,
) -> Iterator[tuple[int, Passage]]:
    for source, path in files:
        for section in read_sections(path, source, skip):
            for passage in chunk(section, model, size, overlap):
                if model.unknown_share([passage.text])[0] > MAX_UNKNOWN:
                    unread[source] = unread.get(source, 0) + 1
                    continue
                sources.add(source)
                key = hashlib.blake2b(embedded_text(passage, model).encode(), digest_size=8).digest()
                yield int.from_bytes(key), passage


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


def _rows_in(old_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key stands among the old ones, or -1."""
    if not len(old_keys):
        return np.full(len(keys), -1)
    order = np.argsort(old_keys)
    rows = order[np.minimum(np.searchsorted(old_keys, keys, sorter=order), len(order) - 1)]
    return np.where(old_keys[rows] == keys, rows, -1)


def _vectors(
    passages: StoredPassages, rows: np.ndarray, old: np.ndarray, model: Embedder, on_progress: Progress | None
) -> Iterator[np.ndarray]:
    done, total = 0, int((rows < 0).sum())
    for at in range(0, len(rows), _BLOCK):
        known = rows[at : at + _BLOCK]
        block = np.empty((len(known), model.dimension), np.float32)
        block[known >= 0] = old[known[known >= 0]]
        if len(new := np.flatnonzero(known < 0)):
            block[new] = model.embed([embedded_text(passages[at + int(i)], model) for i in new])
            done += len(new)
            if on_progress:
                on_progress(done, total)
        yield block
