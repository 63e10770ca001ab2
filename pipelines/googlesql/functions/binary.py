"""Functions of BYTES. Most are those of strings, applied to one character for each byte."""

import re
from string import ascii_lowercase, ascii_uppercase

from pipelines.googlesql.bytes_as_text import as_bytes, as_text, codes, from_hex, hex_pair, joined, to_hex
from pipelines.googlesql.errors import UnsupportedError
from pipelines.googlesql.functions import patterns, strings  # noqa: F401  (their rules are extended here)
from pipelines.googlesql.functions.registry import SCALARS, Call, Scalar, define
from pipelines.googlesql.types import BYTES, STRING, Value
from pipelines.googlesql.writer import Writer

_AS_FOR_STRINGS = (
    "ENDS_WITH INSTR LEFT LPAD LTRIM REGEXP_CONTAINS REGEXP_EXTRACT REGEXP_EXTRACT_ALL REGEXP_REPLACE "
    "REGEXP_SUBSTR REPEAT REPLACE REVERSE RIGHT RPAD RTRIM SPLIT STARTS_WITH STRPOS SUBSTR SUBSTRING "
    "TRANSLATE TRIM"
)
_NO_DEFAULT = ("SPLIT", "TRIM", "LTRIM", "RTRIM")  # for BYTES, these need their second argument


# These would read a byte over 127 as a letter, or as two bytes: \C, \p, and ignoring the case of such a byte.
_NOT_BYTEWISE = r"(?s)\\[CpP]|\(\?[a-zA-Z]*i.*([\x80-\xff]|\\x[{89a-fA-F]|\\[23])"


def _checked_pattern(call: Call, pattern: Value) -> Value:
    construct = f"{call.name} of BYTES with \\C, \\p, or (?i) and a byte over 127,"
    if pattern.text is not None and re.search(_NOT_BYTEWISE, pattern.text):
        raise UnsupportedError(construct)
    if pattern.text is not None or pattern.untyped or not call.w.duckdb:
        return pattern
    w = call.w
    return pattern.at(w.let([pattern.sql], lambda p: w.refuse(w.matches(p, _NOT_BYTEWISE), construct, p)))


def _also_for_bytes(rule: Scalar) -> Scalar:
    def extended(call: Call) -> Value:
        kinds = {value.kind for value in call.arguments}
        if "BYTES" not in kinds:
            return rule(call)
        if "STRING" in kinds or (call.name in _NO_DEFAULT and len(call.nodes) == 1):
            raise call.mismatch(*call.arguments)
        call.arguments = [as_text(call.w, v) if v.kind == "BYTES" else v for v in call.arguments]
        if call.name.startswith("REGEXP_") and call.arguments[1:]:
            call.arguments[1] = _checked_pattern(call, call.arguments[1])
        return as_bytes(call.w, rule(call))

    return extended


SCALARS.update({name: _also_for_bytes(SCALARS[name]) for name in _AS_FOR_STRINGS.split()})


def _recased(w: Writer, letters: str, others: str) -> str:
    characters = as_text(w, Value("$0", BYTES)).sql
    return as_bytes(w, Value(f"translate({characters}, '{letters}', '{others}')", STRING)).sql


define("UPPER", "BYTES -> BYTES", lambda w: _recased(w, ascii_lowercase, ascii_uppercase))
define("LOWER", "BYTES -> BYTES", lambda w: _recased(w, ascii_uppercase, ascii_lowercase))
define("TO_CODE_POINTS", "BYTES -> INT64[]", lambda w: codes(w, "$0"))
define(
    "ASCII",
    "BYTES -> INT64",
    lambda w: f"CASE WHEN $0 IS NOT NULL THEN coalesce(({codes(w, '$0')})[1], 0) END",
)


def _from_codes(w: Writer, *, binary: bool) -> str:
    """NULL if any element is."""

    def any_code(test: str) -> str:
        found = w.each("$0", test.format)
        return w.pick(f"list_contains({found}, TRUE)", f"TRUE = ANY(CAST({found} AS BOOLEAN[]))")

    if binary:
        invalid, result = "{0} NOT BETWEEN 0 AND 255", from_hex(w, joined(w, w.each("$0", hex_pair)))
    else:
        invalid = "{0} NOT BETWEEN 0 AND 1114111 OR {0} BETWEEN 55296 AND 57343"
        result = joined(w, w.each("$0", "chr(CAST({} AS INTEGER))".format))
    checked = w.guard(any_code(invalid), "Invalid code point", result)
    return f"CASE WHEN {any_code('{0} IS NULL')} THEN NULL ELSE {checked} END"


define("CODE_POINTS_TO_BYTES", "INT64[] -> BYTES", lambda w: _from_codes(w, binary=True))
define("CODE_POINTS_TO_STRING", "INT64[] -> STRING", lambda w: _from_codes(w, binary=False))

# UTF-8 in hexadecimal: the first two bytes of a character of three or four, and any later byte.
_OF_THREE, _OF_FOUR = "(?:e0[ab].|ed[89].|e[1-9a-cef][89ab].)", "(?:f0[9ab].|f48.|f[1-3][89ab].)"
_LATER = "[89ab]."
_CHARACTER = f"[0-7].|(?:c[2-9a-f]|d.){_LATER}|{_OF_THREE}{_LATER}|{_OF_FOUR}{_LATER}{_LATER}"
_RUN = f"(?:{_CHARACTER})+|.."


def _repaired(w: Writer) -> str:
    """U+FFFD replaces each byte that is no part of a whole character."""
    digits = to_hex(w, "$0")
    runs = w.pick(
        f"regexp_extract_all({digits}, '{_RUN}')",
        f"ARRAY(SELECT found[1] FROM regexp_matches({digits}, '{_RUN}', 'g') AS found)",
    )
    valid = w.each(
        runs, lambda run: f"CASE WHEN {w.matches(run, f'^(?:{_CHARACTER})')} THEN {run} ELSE 'efbfbd' END"
    )
    data = from_hex(w, joined(w, valid))
    decoded = w.pick(f"coalesce(try(decode($0)), decode({data}))", f"convert_from({data}, 'UTF8')")
    return f"CASE WHEN $0 IS NOT NULL THEN {decoded} END"


define("SAFE_CONVERT_BYTES_TO_STRING", "BYTES -> STRING", _repaired)
