"""Looks over a seed's file before dbt loads it, as dbt takes any text for a table."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pipelines.core.errors import EngineError

_DELIMITERS = {",": ",", ";": ";", "\t": "\\t", "|": "|"}  # each with its spelling in YAML
_SAMPLE_ROWS = 20


class _Row(NamedTuple):
    cells: list[str]
    text: str  # as in the file, without the line end
    line_end: str


def _rows(path: Path, delimiter: str) -> Iterator[_Row]:
    lines: list[str] = []  # those of the current row: a quoted cell may span several

    def noting_lines() -> Iterator[str]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line in file:
                lines.append(line)
                yield line

    for cells in csv.reader(noting_lines(), delimiter=delimiter):
        whole = "".join(lines)
        lines.clear()
        text = whole.rstrip("\r\n")
        yield _Row(cells, text, whole[len(text) :])


def _sample(path: Path, delimiter: str) -> list[list[str]]:
    return [*islice((row.cells for row in _rows(path, delimiter) if row.text.strip()), _SAMPLE_ROWS)]


def _misreading(path: Path, delimiter: str) -> str | None:
    """Why the file's first line is not its header, with the remedy."""
    header, *rows = _sample(path, delimiter) or [[]]
    if not header:
        return "it is empty. Add a header, or delete the file."
    for other in _DELIMITERS if len(header) == 1 else ():
        if header[0].lower() == f"sep={other}":
            return f"its first line, {header[0]!r}, is not a header. Delete that line."
        first, *rest = (len(cells) > 1 for cells in _sample(path, other))
        if other != delimiter and first and (any(rest) or not rest):  # else it is part of one column's name
            return (
                f"its columns are separated by {other!r}, so it would load as one column. "
                f'Set `delimiter: "{_DELIMITERS[other]}"` in the seed\'s config.'
            )
    names = sum(bool(cell.strip()) for cell in header)
    is_title = names == 0 or (names == 1 and header[0].strip())
    if is_title and any(sum(bool(cell.strip()) for cell in row) > names for row in rows):
        return (
            f"its first line, {delimiter.join(header)!r}, is not a header. Delete the lines above the header."
        )
    return None


def _marking_blanks(path: Path, delimiter: str) -> Iterator[_Row | None]:
    """The file's rows, with None for each blank line."""
    width = 0
    for row in _rows(path, delimiter):
        # Below a header of one column, a blank line is a NULL.
        if width != 1 and len(row.cells) <= 1 and not row.text.strip():
            yield None
        else:
            width = width or len(row.cells)
            yield row


def tidy_seed(path: Path, delimiter: str, copy: Path) -> bool:
    """If the file has blank lines or mixed line ends, writes a new `copy` without them and returns True."""
    if len(delimiter) != 1 or not path.is_file():
        return False  # dbt reports this
    try:
        if problem := _misreading(path, delimiter):
            raise EngineError(f"{path}: {problem}")
        line_ends = {row.line_end if row else None for row in _marking_blanks(path, delimiter)}
    except UnicodeDecodeError:
        raise EngineError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except csv.Error as error:
        raise EngineError(f"{path}: {error}. Look for a quote that is never closed.") from None
    if None not in line_ends and len(line_ends - {""}) <= 1:
        return False
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("x", encoding="utf-8", newline="") as tidied:
        tidied.writelines(row.text + "\n" for row in _marking_blanks(path, delimiter) if row)
    return True
