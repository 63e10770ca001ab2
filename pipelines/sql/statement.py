"""A parsed statement, reduced to what it changes."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from pipelines.sql.tokens import Token


class Action(Enum):
    """What a statement does to its target."""

    CHANGE = auto()
    CREATE = auto()
    ENSURE = auto()  # CREATE ... IF NOT EXISTS
    CREATE_TEMPORARY = auto()
    DROP = auto()
    CALL = auto()


class Target(NamedTuple):
    """Something that a statement changes, or a procedure that it calls."""

    parts: tuple[str, ...]  # its name as written, without quotes
    kind: str = "OBJECT"  # anything that lives in a schema; or else "SCHEMA" or "EXTENSION"
    action: Action = Action.CHANGE
    token: Token | None = None  # its name, where the statement gives that as it is

    def __str__(self) -> str:
        return ".".join(self.parts)


@dataclass
class Statement:
    """One statement of a script. Parsed scripts are cached, so only the parser changes these."""

    text: str  # with the comments before it
    start: int  # of `text`, in its script
    head: int  # where its first word is, in `text`
    targets: list[Target] = field(default_factory=list)
    exports: list[Token] = field(default_factory=list)  # the strings that name files to write
    # What CREATE ... IF NOT EXISTS would make in a schema. Its `kind` is the statement's word, such as INDEX.
    ensures: Target | None = None
    problem: str = ""  # why its effects are unknown, as the end of a sentence about it
    runs_code: bool = False  # a block or a procedure, in a language that is not parsed
    # It may change more than its targets: through a function, a view, a trigger or CASCADE.
    may_reach_further: bool = False
    changes_rows: bool = False
