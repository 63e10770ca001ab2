"""Any installed dbt adapter as an engine, through the adapter's own connection, catalog and macros."""

from pipelines.core.spec import EngineSpec
from pipelines.engines.adapter.settings import AdapterSettings


class AdapterSpec(EngineSpec):
    """Serves every `type` that has no engine of its own."""

    settings = AdapterSettings

    def engine(self) -> type:
        from pipelines.engines.adapter.engine import AdapterEngine

        return AdapterEngine

    def bulk(self) -> type:
        from pipelines.engines.adapter.bulk import AdapterBulk

        return AdapterBulk

    def dbt(self) -> type:
        from pipelines.engines.adapter.dbt import AdapterDbt

        return AdapterDbt
