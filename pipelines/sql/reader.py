"""The grammar's view of one statement's tokens."""

from collections.abc import Collection, Sequence
from typing import NoReturn

from pipelines.sql.tokens import Token

_END = Token("", "", 0, "other", -1)


class NotUnderstood(Exception):
    """A statement is outside the grammar. The message is the end of a sentence about it."""


class Reader:
    """A position among tokens. Words are given in upper case, and a phrase is words with spaces between."""

    def __init__(self, tokens: Sequence[Token], *, folds_names: bool, is_cut_short: bool = False) -> None:
        """With `is_cut_short`, the tokens stop within a query, and the rest of it can write nothing."""
        self.is_cut_short = is_cut_short
        self._tokens = tokens
        self._folds_names = folds_names
        self._place = 0

    def peek(self, ahead: int = 0) -> Token:
        place = self._place + ahead
        return self._tokens[place] if place < len(self._tokens) else _END

    def take(self) -> Token:
        token = self.peek()
        self._place += 1
        return token

    def within(self, depth: int) -> bool:
        """Whether the statement that began at this depth of parentheses has more tokens."""
        return self.peek().depth >= max(depth, 0)

    def at(self, phrase: str) -> bool:
        return all(self.peek(ahead).word == word for ahead, word in enumerate(phrase.split()))

    def accept(self, *phrases: str) -> str:
        """Passes the first of these phrases that comes next, and returns it, or else ""."""
        word = self.peek().word
        for phrase in phrases:
            if word and phrase.startswith(word) and self.at(phrase):
                self._place += phrase.count(" ") + 1
                return phrase
        return ""

    def accept_all(self, words: Collection[str]) -> set[str]:
        """Passes any run of these words."""
        found = set()
        while self.peek().word in words:
            found.add(self.take().word)
        return found

    def expect(self, *phrases: str) -> str:
        return self.accept(*phrases) or self.fail()

    def skip_past(self, *words: str) -> str:
        """Passes all up to the first of these words that is not in parentheses, and that word."""
        depth = self.peek().depth
        while self.within(depth):
            if (token := self.take()).depth == depth and token.word in words:
                return token.word
        self.fail()

    def skip_parentheses(self) -> None:
        if self.at("("):
            self.skip_past(")")

    def skip_rest(self, depth: int) -> None:
        while self.within(depth):
            self._place += 1

    def name(self) -> tuple[str, ...]:
        """The parts of a dotted name."""
        parts: list[str] = []
        while not parts or self.accept("."):  # a comment may have split the name's token
            if not self.peek().is_name or self.peek(1).word in ("&", "-"):
                self.fail()
            token = self.take()
            parts += token.folded_parts if self._folds_names else token.parts
        return tuple(parts)

    def fail(self) -> NoReturn:
        place = f'at "{self.peek().text[:30]}"' if self.peek().kind == "name" else "to its end"
        raise NotUnderstood(f"cannot be read {place}, so what it writes is unknown")
