"""A branch's own copies of the files that its statements write."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from pipelines.core.engine import Engine
from pipelines.core.fingerprints import fingerprint
from pipelines.core.naming import Names
from pipelines.sql.tokens import STANDARD, Token, replace, string_value, tokenize

_MAY_READ = re.compile(r"^'|read_|_scan|(?:from|join)\s*'", re.IGNORECASE)
_IS_A_READER = re.compile(r"READ_\w+|\w+_SCAN").fullmatch


def absolute(path: str, start: Path = Path()) -> str:
    """A URL is left as it is. A relative path begins at `start`, by default the working directory."""
    return path.rstrip("/") if "://" in path else str((start / Path(path).expanduser()).resolve())


class BranchFiles:
    """The copy of `exports/a.csv` is `FOLDER/HASH/a.csv`, where the hash is of the whole original path."""

    def __init__(self, engine: Engine, names: Names) -> None:
        """The engine must have a `files_folder`."""
        assert engine.files_folder
        self._engine = engine
        self._folder = (engine.files_folder / names.state_schema(engine.name)).resolve()

    def for_writing(self, path: str) -> str:
        if Path(absolute(path)).is_relative_to(self._folder):
            return path
        copy = self._copy_of(absolute(path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        (self._folder.parent / ".gitignore").write_text("*\n")
        return str(copy)

    def _for_reading(self, path: str, start: Path) -> str:
        """The branch's copy if it has written this file or a folder that holds it, and otherwise `path`."""
        whole = head = absolute(path, start)
        while head:
            if (copy := self._copy_of(head)).exists():
                return f"{copy}{whole[len(head) :]}"
            head = head.rpartition("/")[0]
        return path

    def rewrite(self, sql: str, written: Mapping[Token, str], start: Path = Path()) -> str:
        """`sql` with new paths for the strings in `written`, and reading the copies that the branch has."""
        changes = sorted([*written.items(), *self._reads_in(sql, start)], key=lambda change: change[0].start)
        return replace(sql, [(token, self._engine.literal(path)) for token, path in changes])

    def _reads_in(self, sql: str, start: Path) -> list[tuple[Token, str]]:
        """The strings in `sql` that name a file to read of which the branch has a copy, with that copy.

        A source's location may be a string alone.
        """
        if not (self._folder.exists() and _MAY_READ.search(sql)):
            return []
        found, expects_path, before = [], True, ""
        for token in tokenize(sql, STANDARD):
            if expects_path and token.kind == "string":
                if (copy := self._for_reading(path := string_value(token), start)) != path:
                    found.append((token, copy))
                expects_path = bool(token.depth)  # more may follow in a function's list of files
            elif not (expects_path and token.word in ("[", ",")):
                expects_path = token.word in ("FROM", "JOIN") or bool(
                    token.word == "(" and _IS_A_READER(before)
                )
            before = token.word
        return found

    def _copy_of(self, path: str) -> Path:
        return self._folder / fingerprint(path)[:12] / (PurePath(path).name or "root")
