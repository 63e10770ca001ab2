"""One tool's project on one engine, with its sources."""

from datetime import UTC, datetime, timedelta

from pipelines.core.graph import Relation
from tests.contract import models
from tests.contract.brakes import BRAKES
from tests.support.project import Project
from tests.support.servers import engines_toml, is_real_service


class Site(Project):
    """It must run on a branch named `db.schema`, so that all of its schemas start with that name."""

    def __init__(self, folder, db, tool):
        super().__init__(folder / "team")
        self.db, self.tool = db, tool
        engine_type = db.table["type"]
        self.now = datetime.now(UTC)
        self.long_ago = self.now - timedelta(days=2)  # before the batches that a later build looks back on
        events = {
            "id": [1, 2, 4],
            "amount": [10, 20, 40],
            "happened": [self.long_ago, self.now, self.long_ago],
        }
        self.events = db.put("events", events, key=["id"])
        self.notes = db.put("notes", {"id": [1], "note": ["1"]}, key=["id"])
        self.batch = db.put("batch", {"id": [1], "amount": [1]}, key=["id"])
        if engine_type in BRAKES and not is_real_service(engine_type):
            self.brake = BRAKES[engine_type](db, folder)
        else:
            self.brake = None
            db.put("pause", {"one": [1]})

        table = db.table | ({"run_async_iis": True} if engine_type == "rockset" else {})
        settings = engines_toml(db=table) + '\n[projects.models]\npath = "models"\n'
        pause = self.brake.pause if self.brake else f"{db.schema}.pause"
        if tool == "dbt":
            self.write(models.dbt_files(engine_type, db.schema, pause, f"{self.long_ago:%Y-%m-%d}"))
            self.write({"pipelines.toml": settings + 'schema = "out"\n', **models.seed([(1, 10)])})
        else:
            self.write({"pipelines.toml": settings, **models.sqlx_files(db.schema, pause)})

    def second_round(self):
        """Updates one event, adds one and deletes one, and gives the seed a new row."""
        rows = {"id": [2, 3], "amount": [21, 30], "happened": [self.now, self.now]}
        self.db.change(self.events, rows, delete_where="id = 4")
        if self.tool == "dbt":
            self.write(models.seed([(1, 10), (2, 20)]))

    def rows(self, name, columns="id, amount"):
        """As another client reads them."""
        table = self.db.engine.render(Relation(f"{self.db.schema}_out", name))
        found = self.db.engine.query(f"SELECT {columns} FROM {table}")
        return sorted(tuple(row[column] for column in columns.split(", ")) for row in found)


def key(name):
    return f"db/out/{name}"
