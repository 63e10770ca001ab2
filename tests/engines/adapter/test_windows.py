"""A late row is placed in the window that the model's own filter gives it to."""

import pytest

from pipelines.core.graph import Relation
from tests.contract.harness import case
from tests.support.servers import engines_toml

SOURCE = "select id, happened from {{ source('raw', 'events') }}"


def models(engine_type):
    until = {"pipelines_window_until": "2024-01-05"}
    local = {**until, "pipelines_window": "day", "pipelines_time_zone": "America/New_York"}
    shared = {"materialized": "incremental", "event_time": "happened", "begin": "2024-01-01"}
    configs = {
        "microbatch": {"incremental_strategy": "microbatch", "batch_size": "day", "meta": until},
        "opted_in": {"incremental_strategy": "merge", "unique_key": "id", "meta": local},
    }
    if engine_type == "spark":  # its plain tables can only have partitions replaced
        shared["partition_by"] = "happened"
        configs["opted_in"] = {"incremental_strategy": "insert_overwrite", "meta": local}
    every_row = "{% if model.batch %} where true {% endif %}"  # our own filter keeps those of the window
    return {name: f"{{{{ config({shared | own}) }}}} {SOURCE} {every_row}" for name, own in configs.items()}


@pytest.mark.parametrize(
    ("engine_type", "keys", "kind"),
    [
        case("snowflake", "snowflake", {}, "TIMESTAMP_NTZ", id="snowflake"),
        *(
            pytest.param("spark", {}, kind, id=f"spark-{kind}", marks=pytest.mark.on_request)
            for kind in ("TIMESTAMP", "TIMESTAMP_NTZ", "DATE")
        ),
        *(
            case("trino", "trino", {"timezone": "America/Los_Angeles"}, kind, id=f"trino-{kind}")
            for kind in ("TIMESTAMP(6)", "TIMESTAMP(6) WITH TIME ZONE", "DATE")
        ),
    ],
)
def test_a_late_row_near_midnight_rebuilds_its_own_window(project, open_database, engine_type, keys, kind):
    db = open_database(engine_type, **keys)
    engine, events = db.engine, db.engine.render(Relation(db.schema, "events"))
    engine.create_schema(db.schema)
    engine.execute(f"CREATE TABLE {events} (id INTEGER, happened {kind})")
    table = "{name: events, config: {event_time: happened}}"
    project.env, names = "prod", models(engine_type)
    project.write(
        {
            "pipelines.toml": engines_toml(db=db.table)
            + f'[projects.shop]\npath = "shop"\nschema = "{db.schema}_out"\n',
            "shop/dbt_project.yml": "name: shop\nprofile: shop\n",
            "shop/models/sources.yml": f"sources: [{{name: raw, schema: {db.schema}, tables: [{table}]}}]",
            **{f"shop/models/{name}.sql": sql for name, sql in names.items()},
        }
    )
    for count, time in enumerate(("2024-01-02 12:00", "2024-01-01 22:00", "2024-01-02 02:00"), 1):
        engine.execute(f"INSERT INTO {events} SELECT {count}, CAST(TIMESTAMP '{time}:00' AS {kind})")
        report = project.sync()
        assert report.ok, report.failed
        assert [built.metadata["windows"] for built in report.built.values()] == [4 if count == 1 else 1] * 2
        assert [engine.row_count(Relation(f"{db.schema}_out", name)) for name in names] == [count] * 2
    engine.drop_schema("pipelines_state")
