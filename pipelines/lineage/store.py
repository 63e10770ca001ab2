"""Keeps traced lineage in the cache folder, so that each version of the code is traced once."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from pipelines.core.config import Config
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Graph
from pipelines.core.lineage import TableLineage
from pipelines.core.secrets import has_secret
from pipelines.files import write_atomically


class Entry(NamedTuple):
    """An asset's lineage, with all that it was worked out from."""

    code: str  # as `code_of` gives it
    lineage: TableLineage
    names_read: Mapping[str, object]  # the column names that it took each table to have, by key
    types_read: Mapping[str, object]  # the engine's columns and types, of tables that its macros asked about
    complete: bool  # False if a table that it needed was not there, so that a later try may find more


def code_of(graph: Graph, key: str) -> str:
    return fingerprint(graph.lineage_hashes[key], graph.nodes[key].deps)


@cache
def _own_code() -> str:
    return fingerprint(Path(__file__).with_name("query.py").read_bytes(), version("sqlglot"))


def _file(config: Config) -> Path:
    return config.cache_dir / "lineage" / f"{fingerprint(config.env, _own_code())}.pickle"


@lru_cache(1)
def _read(file: Path, _modified: int) -> Mapping[str, Entry]:
    return pickle.loads(file.read_bytes())


def stored_entries(config: Config) -> Mapping[str, Entry]:
    """By key. While the file is unchanged, this costs one `stat`."""
    file = _file(config)
    try:
        return _read(file, file.stat().st_mtime_ns)
    except (OSError, EOFError, pickle.UnpicklingError):
        return {}


def store_entries(config: Config, graph: Graph, entries: Mapping[str, Entry]) -> None:
    kept = {key: entry for key, entry in stored_entries(config).items() if key in graph.nodes}
    # A column that has no alias is named after its expression.
    entries = {key: entry for key, entry in entries.items() if not has_secret([repr(entry)])}
    with suppress(OSError):  # a read-only image traces each time
        write_atomically(_file(config), pickle.dumps({**kept, **entries}))


def stored_entry(config: Config, graph: Graph, key: str) -> Entry | None:
    """What was traced for an asset's present code, if anything."""
    entry = stored_entries(config).get(key)
    return entry if entry and entry.code == code_of(graph, key) else None
