"""What the engines' Dagster resources share."""

from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

from dagster import ConfigurableResource, InitResourceContext
from pydantic import Field, PrivateAttr, SecretStr, create_model
from pydantic.fields import FieldInfo

from pipelines.config.registry import create_engine
from pipelines.core.engine import Engine
from pipelines.core.settings import EngineSettings


class EngineResource(ConfigurableResource):
    """Its fields are the keys of the engine's table in pipelines.toml; one left as None takes its default."""

    settings_class: ClassVar[type[EngineSettings]]
    _engine: Engine | None = PrivateAttr(default=None)

    @property
    def engine(self) -> Engine:
        """The whole engine: catalog, sessions and transactions. It connects when first used."""
        if self._engine is None:
            settings = self._settings()
            self._engine = create_engine(settings.type, settings)
        return self._engine

    def _settings(self) -> EngineSettings:
        given = {key: value for key in type(self).model_fields if (value := getattr(self, key)) is not None}
        return self.settings_class.model_validate(given)

    def query(self, sql: str, parameters: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Runs a query in the engine's own dialect, with its own style of named parameters."""
        return self.engine.query(sql, parameters)

    def execute(self, sql: str, parameters: Mapping[str, Any] | None = None) -> dict[str, int | float | str]:
        """Runs statements, and returns figures about them that suit asset metadata."""
        return self.engine.execute(sql, parameters)

    def teardown_after_execution(self, context: InitResourceContext) -> None:
        if self._engine:
            self._engine.close()


def resource_base(settings: type[EngineSettings]) -> type[EngineResource]:
    """A base class with a field for each key of `settings`, whose `type` must have a default."""
    fields: dict[str, Any] = {
        key: _field(info) for key, info in settings.model_fields.items() if key != "type"
    }
    base = create_model(f"{settings.__name__}Resource", __base__=EngineResource, **fields)
    base.settings_class = settings
    return base


def _field(info: FieldInfo) -> tuple[Any, Any]:
    kind = _config_type(info.annotation)
    secret = SecretStr in (info.annotation, *get_args(info.annotation))
    options: dict[str, Any] = {"repr": not secret, "json_schema_extra": {"dagster__is_secret": secret}}
    return (kind, Field(**options)) if info.is_required() else (kind | None, Field(None, **options))


def _config_type(annotation: Any) -> Any:
    """The nearest type that Dagster's config has. The settings class checks the rest."""
    origin, members = get_origin(annotation), [each for each in get_args(annotation) if each is not NoneType]
    if origin is Annotated:
        return _config_type(members[0])
    if origin in (Union, UnionType):
        return _config_type(members[0]) if len(members) == 1 else Any
    if origin in (list, tuple):
        return list[_config_type(members[0])]  # type: ignore[misc]
    if origin is dict:
        return dict[str, _config_type(members[1])]  # type: ignore[misc]
    return annotation if annotation in (bool, int, float, Any) else str
