"""Results go to standard output, and progress to standard error."""

import base64
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import click
from tabulate import tabulate


def progress(line: str) -> None:
    click.echo(line, err=True)


def timed_progress(line: str) -> None:
    progress(f"{datetime.now():%H:%M:%S} {line}")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what users' code and child processes print out of a command's result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _to_json(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_to_json(str(key))}: {_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_to_json, value)) + "]"
    if isinstance(value, Decimal) and value.is_finite():
        return format(value, "f")  # a number with all its digits, which `json` cannot write
    if isinstance(value, float) and not math.isfinite(value):
        value = json.dumps(value)  # JSON has no NaN or Infinity
    elif isinstance(value, date | time):
        value = value.isoformat()
    elif isinstance(value, bytes | memoryview):
        value = base64.b64encode(value).decode()
    return json.dumps(value, default=str)


def print_json(value: Any) -> None:
    click.echo(_to_json(value))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    shown = [{name: "NULL" if value is None else str(value) for name, value in row.items()} for row in rows]
    return tabulate(shown, headers="keys", disable_numparse=True)
