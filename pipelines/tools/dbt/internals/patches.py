"""The globals of dbt that we replace, and only for the length of our own calls.

The user's process may use dbt too, as dagster-dbt does, so it must find dbt as it left it.
No patch alters the SQL that dbt sends for a project that it could already run.
"""

import multiprocessing.dummy
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import getattr_static
from pathlib import Path
from typing import Any

import dbt.contracts.graph.nodes
import dbt.parser.read_files
import sqlparse.engine.grouping
from dbt import deprecations, flags, mp_context, plugins, selected_resources, tracking
from dbt.adapters.base import impl
from dbt.adapters.factory import FACTORY
from dbt.parser.manifest import ManifestLoader
from dbt_common import invocation, ui
from dbt_common.clients import jinja
from dbt_common.clients.system import write_file
from dbt_common.events import event_manager_client, functions

from pipelines.core.errors import UsageError
from pipelines.core.secrets import has_secret, redact
from pipelines.tools.dbt.internals.speedups import parse_speedups, speedups, startup_speedups

Globals = dict[tuple[Any, str], Any]  # values, by their module, class or object, and attribute name

_stock_write_parse = ManifestLoader.write_manifest_for_partial_parse
# What dbt itself assigns while it sets up a command.
_ASSIGNED_BY_DBT = {
    plugins: ["PLUGIN_MANAGER"],
    invocation: ["_INVOCATION_ID", "_INVOCATION_STARTED_AT"],
    event_manager_client: ["_EVENT_MANAGER"],
    functions: ["WARN_ERROR", "WARN_ERROR_OPTIONS", "metadata_vars"],
    ui: ["USE_COLOR", "PRINTER_WIDTH"],
    jinja: ["MACRO_DEBUGGING"],
    sqlparse.engine.grouping: ["MAX_GROUPING_DEPTH", "MAX_GROUPING_TOKENS"],
}


@contextmanager
def swapped_in(values: Globals) -> Iterator[None]:
    """Sets these globals until the block ends. What the block assigns to them is saved in `values`."""
    originals = {(owner, name): getattr_static(owner, name) for owner, name in values}
    inherited = [(owner, name) for owner, name in values if name not in vars(owner)]
    try:
        for (owner, name), value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for (owner, name), original in originals.items():
            values[owner, name] = getattr_static(owner, name)
            setattr(owner, name, original)
        for owner, name in inherited:
            delattr(owner, name)


def project_globals(sql_folder: Path | None = None) -> Globals:
    """A new set of dbt's globals, with our patches, for one project to keep.

    dbt saves the SQL that it renders only within `sql_folder`.
    """
    assigned = [(owner, name) for owner, names in _ASSIGNED_BY_DBT.items() for name in names]
    return {target: getattr(*target) for target in assigned} | {
        (flags, "GLOBAL_FLAGS"): Namespace(USE_COLORS=False, SEND_ANONYMOUS_USAGE_STATS=False),
        (FACTORY, "adapters"): {},
        (FACTORY, "plugins"): {},
        (FACTORY, "packages"): dict(FACTORY.packages),
        (impl, "DEFAULT_BASE_BEHAVIOR_FLAGS"): [*impl.DEFAULT_BASE_BEHAVIOR_FLAGS],  # each adapter adds to it
        (deprecations, "active_deprecations"): defaultdict(int),
        (deprecations, "buffered_deprecations"): [],
        (selected_resources, "SELECTED_RESOURCES"): [],
        (tracking, "active_user"): tracking.User(None),  # sends no usage statistics
        # dbt's locks only ever guard threads, and process locks outlive a process that is killed.
        (mp_context, "_MP_CONTEXT"): multiprocessing.dummy,
        (dbt.parser.read_files, "load_file_contents"): _read_without_bom,
        (ManifestLoader, "write_manifest_for_partial_parse"): _write_parse_without_secrets,
        (dbt.contracts.graph.nodes, "write_file"): partial(_write_sql, sql_folder),
        **{target: value for patch in speedups().values() for target, value in patch.items()},
        **startup_speedups(),
        **parse_speedups(),
    }


def _read_without_bom(path: str, strip: bool = True) -> str:
    """dbt would pass a byte-order mark on to the engine as part of the SQL."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.strip() if strip else text


def _write_parse_without_secrets(self: ManifestLoader) -> None:
    """dbt would save the value of each environment variable that the project reads."""
    config = self.root_project
    read = [*self.manifest.env_vars.values(), *config.project_env_vars.values(), str(config.cli_vars or "")]
    if not has_secret(read):
        _stock_write_parse(self)


def _write_sql(folder: Path | None, path: str, contents: str = "") -> bool:
    """dbt would write at every run, and with an absolute `model-paths` or `seed-paths`, over the source."""
    if not (folder and Path(os.path.normpath(path)).is_relative_to(folder)):
        return False
    contents = redact(contents)
    with suppress(FileNotFoundError):
        if Path(path).read_bytes() == contents.encode():
            return True
    return write_file(path, contents)
