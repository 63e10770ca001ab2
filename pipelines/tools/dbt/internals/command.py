"""Runs one of dbt's own commands in this process, with our profile and a manifest that has our names."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, redirect_stderr, redirect_stdout
from contextvars import copy_context
from copy import copy
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import dbt.artifacts.schemas.base
import dbt.artifacts.schemas.run.v5.run
import dbt.events.logging
from dbt.adapters.factory import FACTORY
from dbt.cli import params, requires
from dbt.cli.exceptions import DbtUsageException
from dbt.cli.flags import Flags, args_to_context
from dbt.cli.main import dbtRunner
from dbt.compilation import Linker
from dbt.config.project import load_raw_project
from dbt.parser.manifest import write_manifest
from dbt.task.base import BaseRunner
from dbt.task.clone import CloneRunner
from dbt.task.function import FunctionRunner
from dbt.task.run import MicrobatchBatchRunner, ModelRunner
from dbt_common.clients.system import write_json
from dbt_common.events.event_manager import EventManager
from dbt_common.events.event_manager_client import cleanup_event_logger, ctx_set_event_manager
from dbt_common.events.functions import env_scrubber
from dbt_common.exceptions import DbtBaseException, DbtRuntimeError

from pipelines.core.errors import PipelinesError, UsageError
from pipelines.core.implicit import InputList, InputLog
from pipelines.core.secrets import RedactedStream, redact
from pipelines.sql.guard import Guard
from pipelines.tools.dbt.backend import backend_of, profile_inputs
from pipelines.tools.dbt.dialect import DIALECT
from pipelines.tools.dbt.internals.guarding import guard_adapter
from pipelines.tools.dbt.internals.invocation import no_project, profile_of, without_colours
from pipelines.tools.dbt.internals.patches import Globals, project_globals, swapped_in
from pipelines.tools.dbt.internals.runner import NodeRunner
from pipelines.tools.dbt.internals.tracing import PATCHES, tracing
from pipelines.tools.dbt.outside_build import OutsideBuild
from pipelines.tools.dbt.project import DbtProject
from pipelines.tools.dbt.redaction import without_secrets
from pipelines.tools.dbt.settings import DbtSettings
from pipelines.tools.dbt.trace import Trace, TraceScope

_stock_execute = BaseRunner.compile_and_execute
_stock_register = FACTORY.register_adapter
# For a -V among other short options, as in -qV.
_NO_UPDATE_CHECK = {(params, "get_version_information"): lambda: f"dbt-core {version('dbt-core')}"}


class Loaded(NamedTuple):
    """What a command needs if it reads the project's nodes."""

    project: DbtProject
    runner: NodeRunner  # for its manifest
    guard: Guard
    building: Callable[[OutsideBuild], AbstractContextManager[tuple[InputLog, Callable[[], None]]]]


class DbtCommand:
    """A command line as dbt reads it, with its variables and the project's flags."""

    def __init__(self, arguments: Sequence[str], folder: Path, scratch: Path) -> None:
        """`scratch` is a folder with no profiles.yml. `--help` and bad usage raise click's errors."""
        scratch.mkdir(parents=True, exist_ok=True)
        self._arguments = list(arguments)
        if {"-h", "--help"}.isdisjoint(arguments):
            self._arguments += ["--project-dir", str(folder), "--profiles-dir", str(scratch)]
        try:
            with no_project(), swapped_in({**_NO_UPDATE_CHECK}):
                self.flags: Any = Flags(args_to_context([*self._arguments]))
        except (DbtUsageException, DbtBaseException) as error:
            raise UsageError(without_colours(error)) from None
        self.name: str = self.flags.WHICH  # the last word, as in "generate"

    def run(self, settings: DbtSettings, loaded: Loaded | None = None) -> int:
        """Returns dbt's exit status."""
        reads_secret = bool(loaded and loaded.project.reads_secret)
        options = {
            "vars": settings.vars,
            "send_anonymous_usage_stats": False,
            "upload_to_artifacts_ingest_api": False,
            **({"log_level_file": "none"} if reads_secret else {}),  # a macro may log it in any form
        }
        with no_project():
            own_path = load_raw_project(str(settings.folder)).get("target-path")
        target = settings.folder / (self.flags.TARGET_PATH or own_path or "target")
        patches = project_globals(None if reads_secret else target) | self._patches(settings, reads_secret)
        if loaded:
            patches |= self._graph_patches(settings, loaded)
        with no_project(), swapped_in(patches), chdir(settings.folder), _redacted_output():
            ctx_set_event_manager(EventManager())
            try:
                runner = dbtRunner(loaded.runner.manifest if loaded else None)
                outcome = copy_context().run(runner.invoke, self._arguments, **options)
                if loaded and self.name in ("parse", "ls", "list") and self.flags.WRITE_JSON:
                    write_manifest(loaded.runner.manifest, str(target))  # dbt does so only as it parses
            finally:
                cleanup_event_logger()
        if isinstance(outcome.exception, KeyboardInterrupt):
            raise outcome.exception
        return 0 if outcome.success else 2 if outcome.exception else 1

    def _patches(self, settings: DbtSettings, reads_secret: bool) -> Globals:
        def write_artifact(path: str, content: dict[str, Any]) -> bool:
            return write_json(path, without_secrets(content, reads_secret))

        return {
            **_NO_UPDATE_CHECK,
            (requires, "load_profile"): lambda *given: profile_of(settings, threads=given[-1]),
            (requires, "setup_record_replay"): lambda: None,  # it would save the whole environment
            (Linker, "write_graph"): lambda *given: None,  # a pickle of every node, which nothing reads
            (dbt.events.logging, "env_scrubber"): lambda line: redact(env_scrubber(line)),
            (dbt.artifacts.schemas.base, "write_json"): write_artifact,
            (dbt.artifacts.schemas.run.v5.run, "write_json"): write_artifact,
        }

    def _graph_patches(self, settings: DbtSettings, loaded: Loaded) -> Globals:
        overrides = backend_of(settings).adapter_overrides
        config, engine = loaded.guard.scope.names.config, loaded.guard.engine.name
        scope = TraceScope(config, engine, loaded.project.definitions.code, settings.adapter)

        def register(runtime: Any, *given: Any) -> None:
            _stock_register(runtime, *given)
            runtime.load_dependencies()  # `adapter.dispatch` needs them, and there is no parse to load them
            adapter_type = runtime.credentials.type
            if overrides.connect:
                FACTORY.adapters[adapter_type] = overrides.adapter_class(adapter_type)(runtime, given[0])
                overrides.connect(FACTORY.adapters[adapter_type], loaded.guard.engine, config)
            adapter: Any = FACTORY.lookup_adapter(adapter_type)
            for catalog in loaded.runner.invocation.catalogs:
                adapter.add_catalog_integration(catalog)
            guard_adapter(adapter, loaded.guard, overrides)

        def execute(runner: BaseRunner, *given: Any) -> Any:
            unique_id = runner.node.unique_id
            if runner.node.is_ephemeral_model:  # its readers take over what it has read
                with tracing(Trace(scope, unique_id, InputList())):
                    return _stock_execute(runner, *given)
            key = loaded.project.keys.get(unique_id)
            builds = isinstance(runner, ModelRunner | FunctionRunner | CloneRunner)
            if not (key and builds) or isinstance(runner, MicrobatchBatchRunner):
                return _stock_execute(runner, *given)
            try:
                with loaded.building(self._describe(key, runner.node)) as (inputs, succeeded):
                    if settings.dialect.can_be_translated:
                        inputs.add(DIALECT)
                    with tracing(trace := Trace(scope, unique_id, inputs)):
                        result = _stock_execute(runner, *given)
                    if result.status == "success":
                        node = loaded.guard.scope.names.graph.nodes[key]
                        for read in (*profile_inputs(settings, node), *trace.rewritten()):
                            inputs.add(read)
                        succeeded()
                    return result
            except PipelinesError as error:
                raise DbtRuntimeError(str(error)) from None

        return {
            **{at: copy(value) for at, value in overrides.patches.items()},
            **PATCHES,
            (FACTORY, "register_adapter"): register,
            (BaseRunner, "compile_and_execute"): execute,
        }

    def _describe(self, key: str, node: Any) -> OutsideBuild:
        config, flags = node.config, vars(self.flags)
        is_given = {
            "clone": self.name == "clone",
            "empty": flags.get("EMPTY") and node.resource_type != "seed",
            "sample": flags.get("SAMPLE") and node.resource_type != "seed",
            "event-time-start": flags.get("EVENT_TIME_START")
            and config.get("incremental_strategy") == "microbatch",
            "defer": flags.get("DEFER"),
        }
        refresh = config.get("full_refresh")
        return OutsideBuild(
            key,
            full_refresh=bool(flags.get("FULL_REFRESH") if refresh is None else refresh),
            partial=next((option for option, is_set in is_given.items() if is_set), None),
            can_refresh=refresh is not False,
            closes_missing_rows=bool(config.get("invalidate_hard_deletes"))
            or config.get("hard_deletes") in ("invalidate", "new_record"),
        )


@contextmanager
def _redacted_output() -> Iterator[None]:
    output: Any = RedactedStream(sys.stdout)
    errors: Any = RedactedStream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        yield
