"""Tells whether a project's files have changed, and stores what was compiled from them."""

import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

_NEVER_SOURCE = ("__pycache__", "venv")
_DATABASE_SUFFIXES = (".duckdb", ".wal", ".db", ".locks")


def source_files(folder: Path, skip: Collection[str] = ()) -> Iterator[os.DirEntry[str]]:
    """Files under `folder`, without hidden ones, databases, and the top-level names in `skip`."""
    pending: list[tuple[str, Collection[str]]] = [(str(folder), (*skip, *_NEVER_SOURCE))]
    seen = {os.path.realpath(folder)}
    while pending:
        path, skipped = pending.pop()
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if name[0] == "." or name in skipped or name.endswith(_DATABASE_SUFFIXES):
                    continue
                if entry.is_file():
                    yield entry
                elif entry.is_dir() and (real := os.path.realpath(entry.path)) not in seen:
                    seen.add(real)
                    pending.append((entry.path, _NEVER_SOURCE))


def files_stamp(folder: Path) -> int:
    """A quick token, valid within this process, that differs after any edit. It reads no file."""
    try:
        stats = [(entry.path, entry.stat()) for entry in source_files(folder)]
    except FileNotFoundError:
        return hash(os.urandom(8))  # a file vanished under the scan, which is a change
    return hash(frozenset((path, stat.st_ctime_ns, stat.st_size) for path, stat in stats))


def files_digest(folder: Path) -> str:
    """A hash of the files' relative names and contents."""
    digest = hashlib.sha256()
    for path in sorted(entry.path for entry in source_files(folder)):
        with open(path, "rb") as file:
            digest.update(os.fsencode(path[len(str(folder)) :]))
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def line_with(file: Path, pattern: str) -> str:
    """Words to add to an error, such as " (line 3)". Empty unless exactly one line matches."""
    try:
        lines = file.read_text(encoding="utf-8", errors="replace").split("\n")
    except OSError:
        return ""
    found = [number for number, line in enumerate(lines, 1) if re.search(pattern, line)]
    return f" (line {found[0]})" if len(found) == 1 else ""


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that other processes see the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.chmod(file.name, 0o644)
    os.replace(file.name, path)
