"""Looks over a seed's file before dbt loads it, as dbt takes any text for a table."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from pipelines.core.errors import EngineError

_DELIMITERS = {",": ",", ";": ";", "\t": "\\t", "|": "|"}  # each with its spelling in YAML
_SAMPLE_ROWS = 20
_FIGURES = re.compile(r"\s*-?\d[\d.,:/ -]*")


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


def _remedy(delimiter: str) -> str:
    return f'Set `delimiter: "{_DELIMITERS[delimiter]}"` in the seed\'s config.'


def _titles(rows: list[list[str]]) -> int:
    """How many rows at the top have at most one cell filled."""
    return len(list(takewhile(lambda row: sum(bool(cell.strip()) for cell in row) <= 1, rows)))


def _is_a_table(rows: list[list[str]]) -> bool:
    """Whether the first row names each of several columns, and one of those holds only numbers or dates."""
    header, *body = rows or [[]]
    if len(header) < 2 or not body or any(len(row) != len(header) for row in body):
        return False
    is_named = all(cell.strip() and not _FIGURES.fullmatch(cell) for cell in header)
    return is_named and any(all(map(_FIGURES.fullmatch, column)) for column in zip(*body, strict=True))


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
            return f"its columns are separated by {other!r}, so it would load as one column. {_remedy(other)}"
    others = [each for each in _DELIMITERS if each != delimiter]
    for other in others if len(header) > 1 else ():
        # A column's name may hold the delimiter, as in "Price, EUR".
        if _is_a_table(_sample(path, other)) and not (other in ",|" and _is_a_table([header, *rows])):
            return f"its columns are separated by {other!r}. {_remedy(other)}"
    names = sum(bool(cell.strip()) for cell in header)
    is_title = names == 0 or (names == 1 and header[0].strip())
    is_title = is_title and any(sum(bool(cell.strip()) for cell in row) > names for row in rows)
    # A spreadsheet pads a title of several cells to the table's width.
    is_title = is_title or (len(header) > 2 and not header[-1].strip() and _is_a_table(rows[_titles(rows) :]))
    is_title = is_title or (bool(rows) and len(rows[0]) > len(header) and _is_a_table(rows))
    for other in others:
        split = _sample(path, other)
        if len(split[0]) == 1 and _is_a_table(split[_titles(split) :]):
            is_title = is_title or all(len(row) == 1 for row in rows[: _titles(split)])
    if is_title:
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
