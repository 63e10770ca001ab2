"""What we tell dbt about a project."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.core.settings import EngineSettings
from pipelines.tools.dbt.dialect import Dialect


@dataclass(frozen=True)
class DbtSettings:
    """All that dbt is told about a project, in place of a profile and a command line."""

    folder: Path
    work_dir: Path  # takes the place of the project's target/ and logs/
    connection: EngineSettings
    schema: str
    target: str
    vars: dict[str, Any]
    dialect: Dialect = Dialect()  # noqa: RUF009  (it is immutable)

    @property
    def adapter(self) -> EngineSettings:
        """The connection in dbt's profile, whose type gives the adapter and the SQL that dbt writes."""
        return self.dialect.stand_in or self.connection
