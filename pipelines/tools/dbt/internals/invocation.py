"""What dbt's command line sets up for each command, kept for reuse, with the profile in memory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from click import ClickException
from dbt import tracking
from dbt.adapters.factory import FACTORY, get_adapter_package_names
from dbt.cli.exceptions import DbtUsageException
from dbt.cli.flags import Flags
from dbt.cli.types import Command
from dbt.clients.jinja import get_rendered
from dbt.config.catalogs import get_active_write_integration, load_catalogs
from dbt.config.profile import Profile
from dbt.config.project import load_raw_project
from dbt.config.runtime import RuntimeConfig, load_project
from dbt.context.providers import (
    ParseDatabaseWrapper,
    RuntimeProvider,
    SourceContext,
    generate_runtime_macro_context,
)
from dbt.contracts.graph.manifest import Manifest
from dbt.exceptions import UninstalledPackagesFoundError
from dbt.flags import set_flags
from dbt.mp_context import get_mp_context
from dbt.parser.manifest import ManifestLoader, extended_mashumaro_encoder, extended_mashumuro_decoder
from dbt.plugins import set_up_plugin_manager
from dbt.task.deps import DepsTask
from dbt_common.context import InvocationContext, reliably_get_invocation_var
from dbt_common.events.base_types import BaseEvent, EventLevel
from dbt_common.events.contextvars import task_contextvars
from dbt_common.events.event_manager import EventManager
from dbt_common.events.event_manager_client import ctx_set_event_manager, get_event_manager
from dbt_common.exceptions import DbtBaseException
from dbt_common.invocation import reset_invocation_id

from pipelines.core.config import Config
from pipelines.core.engine import Engine
from pipelines.core.errors import UsageError
from pipelines.core.footprint import Footprint
from pipelines.core.turns import opened
from pipelines.files import line_with
from pipelines.tools.dbt.code_hashes import ParseInputs
from pipelines.tools.dbt.dialect import Dialect
from pipelines.tools.dbt.internals import tracing
from pipelines.tools.dbt.internals.patches import Globals, project_globals, swapped_in
from pipelines.tools.dbt.settings import DbtSettings

# dbt keeps its flags and adapters in globals. With this footprint, no other project is active meanwhile.
ALONE = Footprint(takes=frozenset(["dbt"]))
_UNKNOWN_REFERENCE = re.compile(r"\((\S+)\) depends on a \w+ named '(?:[^'.]+\.)?([^']+)'")
_LOGGED_BY_THE_PROJECT = ("JinjaLogInfo", "JinjaLogWarning", "PrintEvent")


class AdapterOverrides(NamedTuple):
    """How an engine's dbt adapter is changed while one of our projects is active."""

    mixin: type | None = None  # its methods replace the adapter's
    patches: Globals = {}  # for what a subclass cannot reach; each project gets a copy of the values
    start: Callable[[Any], None] = lambda adapter: None  # called as each session of a run begins
    needs_project_folder: bool = False  # it opens relative paths against this process's working directory
    # The adapter's methods that write other than by SQL. Each gives what a call writes, from its arguments.
    api_writes: Mapping[str, Callable[[Mapping[str, Any]], Iterable[Any]]] = {}
    # Set if the mixin runs all statements on our engine, and past `adapter.branch_guard`.
    connect: Callable[[Any, Engine, Config], None] | None = None

    def adapter_class(self, adapter_type: str) -> Any:
        stock: Any = FACTORY.get_adapter_class_by_name(adapter_type)
        # dbt finds an adapter's package by its class's name.
        return type(stock)(stock.__name__, (self.mixin, stock), {}) if self.mixin else stock


class _LogForwarder(EventManager):
    """Passes on what the project itself logs. dbt's own progress lines would repeat the executor's."""

    def __init__(self, log: Callable[[str], None] | None) -> None:
        super().__init__()
        self._log = log

    def fire_event(self, e: BaseEvent, level: EventLevel | None = None, *args: Any, **kwargs: Any) -> None:
        if self._log and type(e).__name__ in _LOGGED_BY_THE_PROJECT:
            self._log(e.message())
        elif (level or e.level_tag()) == EventLevel.WARN:
            super().fire_event(e, level, *args, **kwargs)  # a project may turn warnings into errors


class _OfflineProvider(RuntimeProvider):
    """Resolves sources and vars as a run does, and sends no query."""

    execute = False
    DatabaseWrapper = ParseDatabaseWrapper  # type: ignore[assignment]


def encode_manifest(manifest: Manifest) -> bytes:
    return manifest.to_msgpack(extended_mashumaro_encoder)


def decode_manifest(encoded: bytes) -> Manifest:
    return Manifest.from_msgpack(encoded, decoder=extended_mashumuro_decoder)


@contextmanager
def no_project() -> Iterator[None]:
    """Gives dbt globals of its own, for calls that concern no one project."""
    with opened(partial(swapped_in, project_globals()), ALONE):
        yield


def manifest_json(manifest: Manifest) -> dict[str, Any]:
    with no_project():  # dbt reads its flags here
        return manifest.writable_manifest().to_dict(omit_none=False, context={"artifact": True})


def without_colours(message: object) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", str(message)).strip()


@contextmanager
def _project_errors(settings: DbtSettings, file: str = "") -> Iterator[None]:
    """Turns dbt's errors into ours, which name the project's folder or file."""
    try:
        yield
    except (DbtBaseException, RuntimeError, UnicodeDecodeError) as error:  # a cycle is a RuntimeError
        extra, message = settings.adapter.type, without_colours(error)
        if "Could not find adapter type" in message:
            raise UsageError(
                f"dbt on {extra} needs dagster-sql-pipelines' [{extra}] extra. Install it."
            ) from None
        if isinstance(error, UninstalledPackagesFoundError):
            message = "its dbt packages are missing. Run `pipelines prepare`."
        elif isinstance(error, UnicodeDecodeError):
            message = "a YAML file is not UTF-8 text. Save it as UTF-8."
        elif unknown := _UNKNOWN_REFERENCE.search(message):
            message += line_with(settings.folder / unknown[1], rf"""['"]{re.escape(unknown[2])}['"]""")
        raise UsageError(f"{settings.folder / file}: {message}") from None


def profile_of(settings: DbtSettings, threads: int | None = None) -> Profile:
    target = settings.adapter.dbt_profile(settings.schema)
    own_threads = target.pop("threads", settings.connection.threads)
    credentials = Profile._credentials_from_profile(target, "pipelines", settings.target)
    return Profile.from_credentials(credentials, threads or own_threads, "pipelines", settings.target)


class Invocation:
    """One project's flags, config and adapter. dbt sees them only within `active`."""

    def __init__(
        self,
        settings: DbtSettings,
        overrides: AdapterOverrides,
        command: Command = Command.BUILD,
        *,
        saves_sql: bool = False,
        footprint: Footprint = ALONE,
    ) -> None:
        self.settings = settings
        self.overrides = overrides
        self.footprint = footprint
        self.adapter: Any = None
        self._globals = project_globals(settings.work_dir if saves_sql else None) | tracing.PATCHES
        self._globals |= {at: copy(value) for at, value in overrides.patches.items()}
        self.state = partial(swapped_in, self._globals)
        with self._own_globals(), _project_errors(settings):
            self.flags = self._flags(command)
            set_flags(self.flags)
            profile = profile_of(settings)
            self.project = load_project(
                str(settings.folder),
                self.flags.VERSION_CHECK,
                profile,
                settings.vars,
                require_vars=command is not Command.DEPS,
            )
            set_up_plugin_manager(project_name=self.project.project_name)
            self.config = RuntimeConfig.from_parts(self.project, profile, self.flags)
            catalogs = load_catalogs(str(settings.folder), self.project.project_name, settings.vars)
            self.catalogs = list(map(get_active_write_integration, catalogs))

    def _flags(self, command: Command) -> Flags:
        settings = self.settings
        settings.work_dir.mkdir(parents=True, exist_ok=True)
        with _project_errors(settings, "dbt_project.yml"):  # dbt's message would not name the file
            load_raw_project(str(settings.folder))
        arguments: dict[str, Any] = {
            "project_dir": str(settings.folder),
            "profiles_dir": str(settings.work_dir),
            "log_path": str(settings.work_dir),
            "send_anonymous_usage_stats": False,
            "use_colors": False,
        }
        if command is Command.BUILD:
            arguments["target_path"] = str(settings.work_dir)
        try:
            flags = Flags.from_dict(command, arguments)
        except (ClickException, DbtUsageException) as error:
            message = error.format_message() if isinstance(error, ClickException) else error
            raise UsageError(f"dbt refuses one of the DBT_ variables that are set: {message}") from None
        # Only the executor says which rows are built, and which tables are read.
        for name in (
            "empty",
            "sample",
            "event_time_start",
            "event_time_end",
            "defer",
            "state",
            "defer_state",
        ):
            set_flag(flags, name, None)
        set_flag(flags, "vars", settings.vars)
        set_flag(flags, "single_threaded", True)  # the executor has the threads
        return flags

    @contextmanager
    def _own_globals(self, log: Callable[[str], None] | None = None) -> Iterator[None]:
        context = reliably_get_invocation_var()
        with opened(self.state, self.footprint):
            ctx_set_event_manager(_LogForwarder(log))
            reset_invocation_id()
            tracking.active_user = tracking.User(None)  # it holds `run_started_at`
            token = context.set(InvocationContext(os.environ))
            try:
                yield
            finally:
                context.reset(token)

    @contextmanager
    def active(self, log: Callable[[str], None] | None = None) -> Iterator[None]:
        """Points dbt's globals at this project, with a new invocation id, and puts them back afterwards."""
        with self._own_globals(log), task_contextvars(project_root=self.config.project_root):
            handles_all = self.flags.require_all_warnings_handled_by_warn_error
            get_event_manager().require_warn_or_error_handling = handles_all
            adapter_type = self.config.credentials.type
            if not self.adapter:
                self.adapter = self.overrides.adapter_class(adapter_type)(self.config, get_mp_context())
                self.adapter.set_macro_context_generator(generate_runtime_macro_context)
                for catalog in self.catalogs:
                    with _project_errors(self.settings, "catalogs.yml"):
                        self.adapter.add_catalog_integration(catalog)
            FACTORY.adapters[adapter_type] = self.adapter
            try:
                yield
            finally:
                self.adapter.cleanup_connections()

    def source_folders(self) -> tuple[Path, ...]:
        """The folders whose files dbt reads when it parses."""
        config = self.config
        paths = [*config.all_source_paths, *config.test_paths, *config.docs_paths]
        return tuple(self.settings.folder / path for path in sorted({*paths, config.packages_install_path}))

    def parse(self) -> tuple[Manifest, ParseInputs]:
        flags: Any = self.flags
        with self.active(), _project_errors(self.settings):
            manifest = ManifestLoader.get_full_manifest(self.config)
            projects = {self.config.project_name: self.config, **self.config.load_dependencies()}
            builtin_packages = get_adapter_package_names(self.config.credentials.type)
            runs_batches = manifest.use_microbatch_batches(self.config.project_name)
            with_query = (source for source in manifest.sources.values() if source.loaded_at_query)
            queries = {source.unique_id: self._freshness_query(source, manifest) for source in with_query}
        return manifest, ParseInputs(
            vars={"": self.settings.vars, **{f" {name}": p.vars.to_dict() for name, p in projects.items()}},
            builtin_packages=frozenset(builtin_packages),
            package_roots={name: Path(project.project_root) for name, project in projects.items()},
            environment_variables=frozenset({*manifest.env_vars, *self.config.project_env_vars}),
            target=(self.settings.target, self.settings.schema),
            warnings_fail=bool(flags.WARN_ERROR or flags.WARN_ERROR_OPTIONS.includes("LogTestResult")),
            freshness_queries=queries,
            runs_batches=runs_batches,
        )

    def _freshness_query(self, source: Any, manifest: Manifest) -> tuple[str, ...] | str:
        try:
            context = SourceContext(source, self.config, manifest, _OfflineProvider(), None).to_dict()
            sql = get_rendered(source.loaded_at_query, context, source)
        except DbtBaseException as error:  # as in dbt, this fails only the freshness check
            return f"its loaded_at_query does not render: {without_colours(error)}"
        return tuple(str(sql).split(str(context["this"])))


def run_deps(settings: DbtSettings) -> None:
    """Does what `dbt deps` does."""
    # Installing packages needs no translation, and so no other adapter.
    invocation = Invocation(replace(settings, dialect=Dialect()), AdapterOverrides(), Command.DEPS)
    if invocation.project.packages.packages:
        # dbt moves to the project's folder by itself, and `chdir` is here to move back.
        with invocation.active(), _project_errors(settings), chdir(settings.folder):
            DepsTask(invocation.flags, invocation.project).run()


def set_flag(flags: Flags, name: str, value: object) -> None:
    """Sets a flag, although `Flags` is frozen. dbt reads it in both letter cases."""
    for spelling in (name.lower(), name.upper()):
        object.__setattr__(flags, spelling, value)
