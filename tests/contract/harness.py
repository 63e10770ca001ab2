"""The probes' scratch schema, on a test server."""

import pytest

from pipelines.probes.scratch import Scratch
from tests.support.servers import ADAPTER_TYPES, engine_types


def case(engine_type, *values, group=None, id=None):
    """A test's parameters. All of Spark's tests go to one process, so that one server is started."""
    group = "spark" if engine_type == "spark" else group
    marks = [pytest.mark.xdist_group(group)] if group else []
    marks += [pytest.mark.on_request] * (engine_type == "trino")
    return pytest.param(*values, id=id, marks=marks)


def every_type(group=""):
    return [case(name, name, group=group and f"{name}-{group}") for name in (*engine_types(), *ADAPTER_TYPES)]


class Database(Scratch):
    """`table` is its [engines.x]. Every schema that a test uses starts with `schema`."""

    def __init__(self, table, engine, schema, folder=None):
        super().__init__(engine, schema, folder)
        self.table = table

    def read(self, relation):
        """Without the fields that Rockset adds to every row, which travel with it to other engines."""
        rows = super().read(relation)
        return rows.drop_columns([name for name in ("_id", "_event_time") if name in rows.column_names])

    def clean_up(self):
        with self.engine.hold():
            for schema in self.engine.schemas():
                if schema.startswith(self.schema):
                    self.engine.drop_schema(schema)
        self.engine.close()
