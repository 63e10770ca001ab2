"""Errors that users read. Commands print their message, without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches

from pipelines.core.secrets import redact


class PipelinesError(Exception):
    """A build, a connection or a check failed."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class EngineError(PipelinesError):
    """An engine rejected a statement."""


class UnreachableError(EngineError):
    """An engine could not be reached, or refused the login."""


class Cancelled(PipelinesError):
    """Someone stopped the run."""

    def __init__(self) -> None:
        super().__init__("The run was cancelled.")


class UsageError(PipelinesError):
    """Bad usage, configuration or project, or a refusal."""

    exit_status = 2


def redacted(error: Exception) -> Exception:
    """A library's error as it is, or its redacted traceback if it or one of its causes shows a secret."""
    text = "".join(traceback.format_exception(error))
    return error if isinstance(error, PipelinesError) or redact(text) == text else PipelinesError(text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message about a misspelt `word`; empty if nothing is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
