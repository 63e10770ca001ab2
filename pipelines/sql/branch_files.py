"""A branch's own copies of the files that its statements write."""

import re
from pathlib import Path, PurePath

from pipelines.core.fingerprints import fingerprint
from pipelines.sql.tokens import STANDARD, Token, string_value, tokenize

_MAY_READ = re.compile(r"read_|_scan|(?:from|join)\s*'", re.IGNORECASE)
_IS_A_READER = re.compile(r"READ_\w+|\w+_SCAN").fullmatch


def absolute(path: str) -> str:
    """A URL is left as it is. The engine opens a relative path against the working directory."""
    return path.rstrip("/") if "://" in path else str(Path(path).expanduser().resolve())


class BranchFiles:
    """The copy of `exports/a.csv` is `FOLDER/HASH/a.csv`, where the hash is of the whole original path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def for_writing(self, path: str) -> str:
        if Path(absolute(path)).is_relative_to(self._folder):
            return path
        copy = self._copy_of(absolute(path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        (self._folder.parent / ".gitignore").write_text("*\n")
        return str(copy)

    def for_reading(self, path: str) -> str:
        """The branch's copy if it has written this file or a folder that holds it, and otherwise `path`."""
        whole = head = absolute(path)
        while head:
            if (copy := self._copy_of(head)).exists():
                return f"{copy}{whole[len(head) :]}"
            head = head.rpartition("/")[0]
        return path

    def reads_in(self, sql: str) -> list[tuple[Token, str]]:
        """The strings in `sql` that name a file to read of which the branch has a copy, with that copy."""
        if not (self._folder.exists() and _MAY_READ.search(sql)):
            return []
        found, expects_path, before = [], False, ""
        for token in tokenize(sql, STANDARD):
            if expects_path and token.kind == "string":
                if (copy := self.for_reading(path := string_value(token))) != path:
                    found.append((token, copy))
            elif not (expects_path and token.word in ("[", ",")):
                expects_path = token.word in ("FROM", "JOIN") or bool(
                    token.word == "(" and _IS_A_READER(before)
                )
            before = token.word
        return found

    def _copy_of(self, path: str) -> Path:
        return self._folder / fingerprint(path)[:12] / (PurePath(path).name or "root")
