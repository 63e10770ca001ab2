"""Finds the installed engine types through their entry points."""

from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from pipelines.core.engine import Engine
from pipelines.core.errors import UsageError
from pipelines.core.settings import EngineSettings
from pipelines.core.spec import EngineSpec, Migration

DEFAULT_TYPE = "duckdb"  # it needs no server, so new configurations start with it


@cache
def engine_types() -> dict[str, EntryPoint]:
    """The installed types, by the name that `type` takes in pipelines.toml."""
    return _registered("pipelines.engines")


@cache
def default_engine() -> EntryPoint:
    """The engine that serves every other type, through the dbt adapter of that name."""
    return next(iter(_registered("pipelines.default_engine").values()))


def _registered(group: str) -> dict[str, EntryPoint]:
    if found := {point.name: point for point in entry_points(group=group)}:
        return found
    raise UsageError(
        "An engine type is not registered, so the install is out of date. Reinstall dagster-sql-pipelines."
    )


def entry_point(engine_type: str) -> EntryPoint:
    return engine_types().get(engine_type) or default_engine()


def engine_spec(engine_type: str) -> EngineSpec:
    """Imports a type's spec. Raises UsageError if its package is broken."""
    point = entry_point(engine_type)
    try:
        spec = point.load()()
        if not (isinstance(spec, EngineSpec) and issubclass(spec.settings, EngineSettings)):
            raise TypeError("it is not an EngineSpec with settings")
    except Exception as error:
        raise UsageError(
            f"The engine type '{engine_type}' cannot be loaded from {point.value}: {type(error).__name__}: "
            f"{error}. Reinstall or upgrade the package that provides it."
        ) from None
    return spec


@cache
def installed_specs() -> list[EngineSpec]:
    """Those that load. A broken one is reported only to a configuration that uses it."""
    specs = []
    for engine_type in engine_types():
        with suppress(UsageError):
            specs.append(engine_spec(engine_type))
    return specs


def migrations() -> list[Migration]:
    """Those of every installed type, as a configuration may no longer name the type that it has left."""
    return [spec.migration for spec in installed_specs() if spec.migration]


def extra_for(engine_type: str) -> str | None:
    """The pip extra that installs a type's driver, if its package has one of the type's name."""
    package = entry_point(engine_type).dist
    return engine_type if package and engine_type in package.metadata.get_all("Provides-Extra", []) else None


def create_engine(name: str, settings: EngineSettings) -> Engine:
    """Imports the engine's driver. It does not connect."""
    try:
        return engine_spec(settings.type).engine()(name, settings)
    except ImportError as error:
        package, extra = entry_point(settings.type).dist, extra_for(settings.type)
        remedy = f"{package.name} with its [{extra}] extra" if package and extra else "it"
        raise UsageError(f"Engine '{name}' cannot import its driver: {error}. Install {remedy}.") from None
