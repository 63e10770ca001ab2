"""Keeps secrets out of every message that is logged, shown or stored."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TextIO, TypeVar
from urllib.parse import unquote

Value = TypeVar("Value")

_MASK = "***"
_CUT = "..."  # where a server has shortened the statement that it quotes
_SHORTEST_CUT = 4  # characters of a secret that are hidden beside a cut
_SHORTEST_PART = 8  # of the parts that a stray quote or a line break can split it into
_SHORTEST_START = 16  # of a start that is hidden wherever it is, as some cuts leave no sign
# The names of variables and vars that hold secrets. Only the end counts, as in TOKEN but not TOKEN_LIMIT.
SECRET_NAME = re.compile(
    r"^DBT_ENV_SECRET|(PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|(^|_)PASS|_PWD|CONNECTION_STRING|"
    r"(API|ACCESS|ACCOUNT|PRIVATE|SECRET|SIGNING|ENCRYPTION)_?KEY)$",
    re.IGNORECASE,
)
# A password within a URL, a URL's query, or a connection string.
_IN_AN_ADDRESS = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@"
    r"|(?:^|(?<=[\s;?&]))(?:\w*(?:password|secret|token)|passwd|pwd|api_?key|accountkey|sig)="
    r"(?:'([^']+)'|\{([^}]+)\}|([^\s&;]+))",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{200,}=*\s*")
# What stands before a password in SQL, JSON, a connection string or a URL.
_AS_A_CREDENTIAL = (
    r"""((?:pass(?:word|wd)?|pwd|secret|token|api_?key)\\?["']?(?:\s*[=:]\s*\\?["']?|\s+E?')|://[^\s/:@]*:)"""
)
_COMMON_PASSWORDS = {"admin", "dagster", "default", "false", "none", "password", "postgres", "postgresql"}
_COMMON_PASSWORDS |= {"root", "secret", "test", "token", "true"}


class _Secret:
    """Finds one secret, in any letter case and however its punctuation is escaped."""

    def __init__(self, value: str) -> None:
        self.value = value
        self._encoded = list(_encodings(value)) if len(value) >= _SHORTEST_CUT + 2 else []
        self._hint = max(re.findall("[a-z0-9]*", value.lower()), key=len)  # every spelling has this
        self._spelt = "".join(map(_spellings, value))
        self._is_word = bool(re.fullmatch("[a-z]{1,10}|[0-9]{1,8}", value))

    def hide(self, text: str) -> str:
        for form in self._encoded:
            text = text.replace(form, _MASK)
        is_there = self._hint in text.lower()
        if len(self.value) < _SHORTEST_CUT or self.value.lower() in _public:
            # Masking it anywhere else would garble the message, and give the password away.
            pattern = rf"{_AS_A_CREDENTIAL}{self._spelt}(?!\w)"
            return re.sub(pattern, rf"\1{_MASK}", text, flags=re.I) if is_there else text
        if self._is_word:  # but not as a part of a name or a path
            return re.sub(rf"(?<![\w/.-]){self.value}(?![\w/-]|\.\w)", _MASK, text) if is_there else text
        if is_there:
            text = re.sub(self._spelt, _MASK, text, flags=re.I)
        for form in {self.value, self.value.replace("'", "''")}:
            text = _hide_remains(text, form)
        return text


def _spellings(character: str) -> str:
    """A pattern for the character as SQL, JSON, Python, URLs and HTML write it, also one within another."""
    if character.isascii() and character.isalnum():
        return character
    raw, code = character.encode(errors="replace"), ord(character)
    units = character.encode("utf-16-be", errors="replace").hex(" ", 2).split()
    forms = [
        "".join(f"%(?:25)*{byte:02x}" for byte in raw),
        "".join(rf"\\+x{byte:02x}" for byte in raw),
        "".join(rf"\\+u{unit}" for unit in units),
        rf"\\+x{code:02x}|&#0*{code};|&#x0*{code:x};",
        *{"'": ["&apos;", "'\"'\"'"], '"': ["&quot;"], "&": ["&amp;"], "<": ["&lt;"], ">": ["&gt;"]}.get(
            character, ()
        ),
        *{" ": [r"\+"], "\n": [r"\\+n"], "\r": [r"\\+r"], "\t": [r"\\+t"]}.get(character, ()),
        r"\\{1,8}" if character == "\\" else rf"\\{{0,7}}{re.escape(character)}",
    ]
    return f"(?:{'|'.join(forms)})" + ("{1,4}" if character in "'\"`%" else "")  # SQL doubles these


def _encodings(value: str) -> Iterator[str]:
    """In hexadecimal, and in base64 at each of the three offsets that it can have within longer text."""
    raw = value.encode(errors="replace")
    yield from (raw.hex(), raw.hex().upper())
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for offset in range(3):
            yield encode(bytes(offset) + raw).decode()[-(-offset * 4 // 3) : (offset + len(raw)) * 4 // 3]


def _hide_remains(text: str, secret: str) -> str:
    """Hides what is left of a secret that was cut short."""
    if len(secret) > _SHORTEST_START and " " not in secret:
        while (start := text.find(secret[:_SHORTEST_START])) >= 0:
            length = max(n for n in range(len(secret) + 1) if text.startswith(secret[:n], start))
            text = text[:start] + _MASK + text[start + length :]
    if _CUT not in text:
        return text
    parts = text.split(_CUT)
    for index, part in enumerate(parts):
        follows_cut, precedes_cut = index > 0, index < len(parts) - 1
        if follows_cut and precedes_cut and len(part) >= _SHORTEST_PART and part in secret:
            part = _MASK
        lengths = range(min(len(secret) - 1, len(part)), _SHORTEST_CUT - 1, -1)
        if precedes_cut and (n := next((n for n in lengths if part.endswith(secret[:n])), 0)):
            part = part[:-n] + _MASK
        if follows_cut and (n := next((n for n in lengths if part.startswith(secret[-n:])), 0)):
            part = _MASK + part[n:]
        parts[index] = part
    return _CUT.join(parts)


# For the whole process, so that an error is redacted wherever it is raised. The longest comes first.
_secrets: list[_Secret] = []
_public: set[str] = set(_COMMON_PASSWORDS)  # words that messages use in their own right


def register_secret(value: str, *, is_public: bool = False) -> None:
    """Makes `redact` hide this value from now on. It `is_public` if it is also a user's name or the like."""
    global _secrets
    if is_public:
        _public.add(value.lower())
    # A statement splits a password at a quote that was not escaped, and logs split a key into its lines.
    parts = re.findall(r"(?m)^[\w+/=]{40,}$", value) if re.search(r"[\n{]", value) else re.split("'", value)
    values = {value, *(part for part in parts if len(part) >= _SHORTEST_PART)}
    if value.strip() and (new := values - {secret.value for secret in _secrets}):
        _secrets = sorted([*_secrets, *map(_Secret, new)], key=lambda secret: -len(secret.value))


def register_named_secrets(values: Mapping[str, Any]) -> None:
    """Registers the variables or vars that are named like secrets, and the secrets that any others hold."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            register_named_secrets(value)
        elif isinstance(value, str):
            if SECRET_NAME.search(str(name)):
                register_secret(value)
            for secret in _secrets_in(value):
                register_secret(secret)


def _secrets_in(text: str) -> list[str]:
    """An address's passwords, also as a driver decodes them, or a private key, which may be in base64."""
    forms = [text]
    if _BASE64.fullmatch(text):
        with suppress(ValueError):
            forms.append(base64.b64decode(text).decode())
    if _PRIVATE_KEY.search(forms[-1]):
        # Its lines are hidden one by one too, however JSON or a path has joined them.
        return [*forms, *re.findall(r"[A-Za-z0-9+/]{40,}", forms[-1].replace("\\n", "\n"))]
    written = ["".join(groups) for groups in _IN_AN_ADDRESS.findall(text)]
    return [*written, *map(unquote, written)]


def has_secret(values: Iterable[str | None]) -> bool:
    known = {secret.value for secret in _secrets}
    return any(value in known or redact(value) != value for value in values if value)


def redact(text: str) -> str:
    """`text` with *** for each secret, and for what is left of one that was cut short."""
    for secret in _secrets:
        text = secret.hide(text)
    return text


def redact_within(value: Value) -> Value:
    """A copy of nested dicts, lists and tuples, with each text in them redacted."""
    found: Any = value
    if not _secrets:
        return value
    if isinstance(value, str):
        found = redact(value)
    elif isinstance(value, bytes | memoryview):
        found = redact(bytes(value).decode(errors="surrogateescape")).encode(errors="surrogateescape")
    elif isinstance(value, dict):
        found = {key: redact_within(each) for key, each in value.items()}
    elif isinstance(value, list | tuple):
        found = getattr(value, "_make", type(value))(map(redact_within, value))
    return found


class RedactedStream:
    """Stands in for standard output or error, to cover what libraries and users' code write there."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))
