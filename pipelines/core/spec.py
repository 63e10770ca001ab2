"""How an engine is registered: one `EngineSpec`, named by an entry point in the group `pipelines.engines`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from pipelines.core.engine import Engine
from pipelines.core.settings import EngineSettings

if TYPE_CHECKING:
    from pipelines.core.builder import RunContext
    from pipelines.core.graph import Node
    from pipelines.tools.dataform.backend import Backend
    from pipelines.tools.dbt.backend import DbtBackend
    from pipelines.tools.draft import Draft
    from pipelines.tools.transfer.bulk import Bulk


class Migration(Protocol):
    """Keeps the projects written for one type of engine working after the engine's `type` is changed.

    Each `table` is an `[engines.x]` table as it is written. Instances must compare equal by value.
    """

    ignores_databases: bool  # the databases that such projects name mean nothing
    warning: str  # follows the table's name while it has leftover keys, which replace `{keys}`

    def recognizes(self, table: Mapping[str, Any]) -> bool:
        """Whether the table is of this type, or was until its `type` changed."""

    def leftover_keys(self, table: Mapping[str, Any]) -> list[str]:
        """The keys that remain from this type, and that the table's new type would refuse."""

    def default_schema(self, table: Mapping[str, Any]) -> Any:
        """The `schema` of a project that sets none, if the table gives one."""

    def implied_config(self, run: "RunContext", node: "Node", config: Mapping[str, Any]) -> dict[str, str]:
        """What to add to the `config` of an incremental dbt model whose table exists."""


class EngineSpec(ABC):
    """All that the rest of the package knows of one type of engine.

    Reading `pipelines.toml` imports the spec, so its module must import no driver. Each method imports
    the class that it returns. A method that returns None leaves the tool to its default.
    """

    settings: type[EngineSettings]  # its keys in pipelines.toml, and its capabilities
    migration: Migration | None = None  # set if projects written for it can move to other types

    @abstractmethod
    def engine(self) -> type[Engine]:
        """The class that talks to the engine."""

    def bulk(self) -> "type[Bulk] | None":
        """Moves rows in and out as Arrow batches. Without it, the engine has no transfers and no `diff`."""
        return None

    def draft(self) -> "type[Draft] | None":
        """Publishes a table's new version, on an engine with transactions where a commit is not enough."""
        return None

    def dbt(self) -> "type[DbtBackend] | None":
        """Changes how dbt projects are read and built, if the engine's dbt adapter needs that."""
        return None

    def dbt_stand_in(self, engine: EngineSettings, production: Mapping[str, str]) -> EngineSettings | None:
        """If this type's dbt projects can be translated for `engine`, the connection that dbt is told of.

        It is never opened. `production` is the project's entry in `Config.production_engines`.
        """
        return None

    def translated_dbt(self) -> "type[DbtBackend]":
        """Builds the projects for which `dbt_stand_in` gives a connection."""
        raise NotImplementedError

    def dataform(self) -> "type[Backend] | None":
        """Runs SQLX, if translating it and sending it as it is will not do."""
        return None
