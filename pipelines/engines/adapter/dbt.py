"""dbt projects on an adapter's engine. dbt builds them as it would by itself."""

from pipelines.tools.dbt.backend import DbtBackend, Kind

_REFRESHED_BY_THE_SERVER = ("dynamic_table", "streaming_table")


class AdapterDbt(DbtBackend):
    """Watches the tables that the server refreshes on a schedule of its own."""

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        return kind._replace(self_changing=kind.name in _REFRESHED_BY_THE_SERVER)
