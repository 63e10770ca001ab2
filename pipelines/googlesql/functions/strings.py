"""Functions of strings and bytes."""

from dataclasses import replace

from pipelines.googlesql.functions.registry import Call, define, overloaded, scalar
from pipelines.googlesql.types import Value
from pipelines.googlesql.writer import Writer

_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
# Letters whose capitals are several letters, other than the German sharp s.
_EXPANDING = "[\u0149\u01f0\u0390\u03b0\u0587\u1e96-\u1e9a\u1f50-\u1f56\u1f80-\u1ffc\ufb00-\ufb17]"
_NOT_LATIN = "[^\\x01-\\x7f\u00c0-\u00de\u00e0-\u012f]"  # the rest have simple cases and one normal form
_ASCII = "strlen($0) = length($0)"
_LARGEST = 2**30


def _int(operand: str) -> str:
    return f"CAST(greatest(least({operand}, {_LARGEST}), -{_LARGEST}) AS INTEGER)"


def _size(operand: str, too_large: str) -> str:
    """Keeps the size small, as DuckDB computes constant expressions even in a branch that is not taken."""
    return f"CAST(CASE WHEN {too_large} THEN 0 ELSE {operand} END AS INTEGER)"


def _upper(w: Writer) -> str:
    others = w.refuse(
        w.matches("$0", _EXPANDING),
        "UPPER of a ligature or a polytonic letter",
        "upper(replace($0, 'ß', 'SS'))",
    )
    return f"CASE WHEN {_ASCII} THEN upper($0) ELSE {others} END"


def _lower(w: Writer) -> str:
    final_sigma = "regexp_replace($0, '(\\pL\\pM*)\u03a3(\\PL|$)', '\\1\u03c2\\2', 'g')"
    return f"CASE WHEN {_ASCII} THEN lower($0) ELSE lower(replace({final_sigma}, '\u0130', 'i\u0307')) END"


define("UPPER", "STRING -> STRING", _upper, 'upper($0 COLLATE "und-x-icu") COLLATE "C"')
define("LOWER", "STRING -> STRING", _lower, 'lower($0 COLLATE "und-x-icu") COLLATE "C"')
define("LENGTH CHAR_LENGTH CHARACTER_LENGTH", "STRING -> INT64", "length($0)")
define("LENGTH BYTE_LENGTH OCTET_LENGTH", "BYTES -> INT64", "octet_length($0)")
define("BYTE_LENGTH OCTET_LENGTH", "STRING -> INT64", "strlen($0)", "octet_length($0)")
for _name, _function in (("TRIM", "btrim"), ("LTRIM", "ltrim"), ("RTRIM", "rtrim")):
    define(_name, "STRING -> STRING", f"{_name}($0, '{_WHITESPACE}')", f"{_function}($0, '{_WHITESPACE}')")
    define(_name, "STRING STRING -> STRING", f"{_name}($0, $1)", f"{_function}($0, $1)")

_NEGATIVE = "the length is negative"
_START = _int("CASE WHEN $1 < 0 THEN greatest(length($0) + $1 + 1, 1) ELSE greatest($1, 1) END")
define("SUBSTR SUBSTRING", "STRING INT64 -> STRING", f"substr($0, {_START})")
define(
    "SUBSTR SUBSTRING",
    "STRING INT64 INT64 -> STRING",
    f"substr($0, {_START}, {_int('$2')})",
    fails={"$2 < 0": _NEGATIVE},
)
define("LEFT", "STRING INT64 -> STRING", f"left($0, {_int('$1')})", fails={"$1 < 0": _NEGATIVE})
define("RIGHT", "STRING INT64 -> STRING", f"right($0, {_int('$1')})", fails={"$1 < 0": _NEGATIVE})
_BAD_LENGTH = "$1 NOT BETWEEN 0 AND 1048576"
_BAD_COUNT = "$1 < 0 OR length($0) * CAST($1 AS FLOAT8) > 1048576"
_BAD_SIZE = "the length is negative or over 1 MB"
for _name in ("LPAD", "RPAD"):
    _pad, _fails = f"{_name}($0, {_size('$1', _BAD_LENGTH)}", {_BAD_LENGTH: _BAD_SIZE}
    define(_name, "STRING INT64 -> STRING", f"{_pad}, ' ')", fails=_fails)
    define(_name, "STRING INT64 STRING -> STRING", f"{_pad}, $2)", fails=_fails | {"$2 = ''": "no pattern"})
define(
    "REPEAT",
    "STRING INT64 -> STRING",
    f"repeat($0, {_size('$1', _BAD_COUNT)})",
    fails={_BAD_COUNT: _BAD_SIZE},
)
define("REPLACE", "STRING STRING STRING -> STRING", "replace($0, $1, $2)")
define(
    "REVERSE", "STRING -> STRING", "array_to_string(list_reverse(string_split($0, '')), '')", "reverse($0)"
)
define("STARTS_WITH", "STRING STRING -> BOOL", "starts_with($0, $1)")
define("ENDS_WITH", "STRING STRING -> BOOL", "ends_with($0, $1)", "right($0, length($1)) = $1")
define("STRPOS INSTR", "STRING STRING -> INT64", "strpos($0, $1)")


def _instr(w: Writer, occurrence: str) -> str:
    """Occurrences may overlap. A negative position counts, and searches, from the end."""
    fits = "substr($0, p, length($1)) = $1 AND (p >= $2 AND $2 > 0 OR p <= length($0) + $2 + 1 AND $2 < 0)"
    places = "generate_series(1, length($0))"
    found = w.pick(
        f"list_filter({places}, lambda p: {fits})[{occurrence} * sign($2)]",
        f"(ARRAY(SELECT p FROM {places} p WHERE {fits} ORDER BY p * sign($2)))[{occurrence}]",
    )
    return w.refuse("$1 = ''", "INSTR of an empty string from a position", f"coalesce({found}, 0)")


_NO_POSITION = {"$2 = 0": "the position is 0"}
define("INSTR", "STRING STRING INT64 -> INT64", lambda w: _instr(w, "1"), fails=_NO_POSITION)
define(
    "INSTR",
    "STRING STRING INT64 INT64 -> INT64",
    lambda w: _instr(w, "$3"),
    fails=_NO_POSITION | {"$3 < 1": "the occurrence is not positive"},
)
define(
    "TRANSLATE",
    "STRING STRING STRING -> STRING",
    "translate($0, $1, $2)",
    None,
    {"len(list_distinct(string_split($1, ''))) < length($1)": "a source character is repeated"},
)
_SPLIT = "CASE WHEN $0 = '' THEN ARRAY[''] ELSE string_to_array($0, {}) END"
define("SPLIT", "STRING -> STRING[]", "string_split($0, ',')", _SPLIT.format("','"))
define(
    "SPLIT",
    "STRING STRING -> STRING[]",
    "CASE WHEN $0 = '' THEN [''] ELSE string_split($0, $1) END",
    _SPLIT.format("nullif($1, '')"),
)
define("ASCII", "STRING -> INT64", "ascii($0)", fails={"ascii($0) > 127": "the first character is not ASCII"})
define("UNICODE", "STRING -> INT64", "ascii($0)")
define(
    "CHR",
    "INT64 -> STRING",
    "chr(CAST($0 AS INTEGER))",
    fails={"$0 NOT BETWEEN 0 AND 1114111 OR $0 BETWEEN 55296 AND 57343": "invalid code point"},
)


@scalar("CHR")
def _chr(call: Call) -> Value:
    value, code = overloaded(call), call.arguments[0].literal
    return replace(value, text=chr(code)) if code in range(1, 0xD800) else value


define("NORMALIZE", "STRING -> STRING", "nfc_normalize($0)", "normalize($0)")


def _initcap(w: Writer) -> str:
    delimiters = r"\s\[\](){}/|\\<>!?@\"^#$&~_,.:;*%+\-"
    words = f"regexp_extract_all($0, '[{delimiters}]|[^{delimiters}]+')"
    capital = "upper(left(word, 1)) || lower(substr(word, 2))"
    joined = f"array_to_string(list_transform({words}, lambda word: {capital}), '')"
    return w.refuse(
        w.matches("$0", _NOT_LATIN),
        "INITCAP outside the Latin alphabet",
        f"coalesce({joined}, '')",
    )


def _contains(w: Writer) -> str:
    lower = w.pick("lower({})", 'lower({} COLLATE "und-x-icu")').format
    found = f"strpos({lower('$0')}, {lower('$1')}) > 0"
    return w.refuse(w.matches("($0 || $1)", _NOT_LATIN), "CONTAINS_SUBSTR outside the Latin alphabet", found)


define("INITCAP", "STRING -> STRING", _initcap, None)
define("CONTAINS_SUBSTR", "STRING STRING -> BOOL", _contains)


define("TO_HEX", "BYTES -> STRING", "lower(hex($0))", "encode($0, 'hex')")
_EVEN = "CASE WHEN length($0) % 2 = 1 THEN '0' || $0 ELSE $0 END"
define(
    "FROM_HEX",
    "STRING -> BYTES",
    f"unhex({_EVEN})",
    f"decode({_EVEN}, 'hex')",
    {"NOT $0 ~ '^[0-9a-fA-F]*$'": "invalid hex"},
)
define("TO_BASE64", "BYTES -> STRING", "base64($0)", "replace(encode($0, 'base64'), chr(10), '')")
_BARE = "regexp_replace($0, '[=\\s]', '', 'g')"
_PADDED = f"rpad({_BARE}, CAST(ceil(length({_BARE}) / 4.0) * 4 AS INTEGER), '=')"
_SYMBOL = "(\\s*[A-Za-z0-9+/])"
_BASE64 = f"^({_SYMBOL}{{4}})*({_SYMBOL}{{2}}(\\s*=\\s*=)?|{_SYMBOL}{{3}}\\s*=?)?\\s*$"
define(
    "FROM_BASE64",
    "STRING -> BYTES",
    f"from_base64({_PADDED})",
    f"decode({_PADDED}, 'base64')",
    {f"NOT $0 ~ '{_BASE64}'": "invalid base64"},
)

define(
    "TO_CODE_POINTS",
    "STRING -> INT64[]",
    "CASE WHEN $0 = '' THEN [] ELSE list_transform(string_split($0, ''), lambda c: ascii(c)) END",
    lambda w: w.each("string_to_array($0, NULL)", lambda character: f"ascii({character})"),
)
define(
    "EDIT_DISTANCE",
    "STRING STRING -> INT64",
    # DuckDB counts bytes.
    lambda w: w.refuse(
        "strlen($0 || $1) > length($0 || $1)", "EDIT_DISTANCE outside ASCII", "levenshtein($0, $1)"
    ),
    None,
)
