"""The schema names that a branch may use."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from pipelines.core.config import Config
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Graph
from pipelines.core.naming import STATE_SCHEMA, Names, written_schemas

_HASH_LENGTH = 6
_SHORTEST_PREFIX = 8
# A leading digit breaks SQL that leaves a name unquoted. PostgreSQL and RisingWave keep pg_ and rw_.
_BAD_START = re.compile(r"\d|(pg|rw)(_|$)")
_STATE_NAME = re.compile(rf"(.+?)(_[0-9a-f]{{{_HASH_LENGTH}}})?_{STATE_SCHEMA}")


@dataclass(frozen=True)
class Owner:
    """A branch, as one person's clone or one CI job has it."""

    branch: str
    ci: bool = False
    holder: str = ""  # an id of that clone and user, or of that job; empty in release 0.1.0's records

    def __str__(self) -> str:
        return f"branch '{self.branch}'" + (" in CI" if self.ci else "")


def candidates(owner: Owner, schema: str, max_bytes: int, *, hashed: bool = False) -> Iterator[str]:
    """Names for the owner's copy of `schema`, best first and without end. All but the first hold a hash."""
    unaccented = "".join(
        letter for letter in unicodedata.normalize("NFKD", owner.branch) if not unicodedata.combining(letter)
    )
    words = re.findall("[a-z0-9]+", unaccented.lower())
    prefix = "_".join(["ci", *words] if owner.ci else words)
    if not prefix or _BAD_START.match(prefix):
        prefix = f"b_{prefix}"
    if words and not hashed and len(f"{prefix}_{schema}".encode()) <= max_bytes:
        yield f"{prefix}_{schema}"
    room = max_bytes - _HASH_LENGTH - 2
    prefix = prefix[: max(room - len(schema.encode()), _SHORTEST_PREFIX)].rstrip("_")
    ending = schema.encode()[: room - len(prefix)].decode(errors="ignore")
    for attempt in count():
        digest = fingerprint(
            owner.branch + owner.holder, owner.ci, attempt, schema if ending != schema else ""
        )
        yield f"{prefix}_{digest[:_HASH_LENGTH]}_{ending}"


def state_prefix(schema: str) -> str | None:
    """If `schema` is named like a branch's state schema, how all of that branch's schemas start."""
    match = _STATE_NAME.fullmatch(schema)
    return match[1] if match else None


def production_schemas(config: Config, graph: Graph) -> dict[str, set[str]]:
    """By engine, in lower case, the schemas of production and of sources, whether or not they exist yet."""
    plain = Names(config, graph)
    reserved: dict[str, set[str]] = {engine: set() for engine in config.engines}
    for key, node in graph.nodes.items():
        reserved[node.engine].add(plain.production(key).schema.lower())
    for schema in written_schemas(config, graph):
        reserved[schema.engine].add(schema.schema.lower())
    return reserved
