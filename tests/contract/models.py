"""The files of one dbt project and one SQLX project, in SQL that every engine takes.

Each has a model named after every kind in KINDS, over the source `events`. Beside those:

- `fragile` fails while a note in the source `notes` is no number. `after_fragile` reads it, and
  `independent` reads the same source.
- `slow` appends the source `batch`, with no key and no filter. It also reads `pause`, which brakes.py can
  make slow. `after_slow` reads it.
"""

KINDS = {
    "dbt": ["table", "view", "ephemeral", "append", "keyed", "microbatch", "materialized_view", "seed",
            "snapshot"],
    "sqlx": ["table", "view", "materialized_view", "append", "keyed", "operation"],
}  # fmt: skip


def _troubles(source, ref, pause):
    return {
        "fragile": ("table", f"select id, cast(note as int) as amount from {source('notes')}"),
        "after_fragile": ("table", f"select id, amount from {ref('fragile')}"),
        "independent": ("table", f"select id, note from {source('notes')}"),
        "slow": ("incremental", f"select b.id, b.amount * p.one as amount from {source('batch')} b "
                                f"cross join {pause} p"),
        "after_slow": ("table", f"select id, amount from {ref('slow')}"),
    }  # fmt: skip


def seed(rows):
    return {"models/seeds/seed.csv": "id,amount\n" + "".join(f"{id},{amount}\n" for id, amount in rows)}


def dbt_files(engine_type, raw, pause, begin):
    """`raw` is the sources' schema, and `begin` is the day of the oldest event."""

    def source(name):
        return f"{{{{ source('raw', '{name}') }}}}"

    def ref(name):
        return f"{{{{ ref('{name}') }}}}"

    def model(materialized, sql, **config):
        settings = "".join(f", {name}={value!r}" for name, value in config.items())
        return f"{{{{ config(materialized='{materialized}'{settings}) }}}}\n{sql}"

    events = f"select id, amount from {source('events')}"
    unique_key, with_key = "id", events
    if engine_type == "rockset":  # it merges on _id alone
        unique_key, with_key = "_id", f"select cast(id as string) as _id, id, amount from {source('events')}"
    merging = {"incremental_strategy": "merge"} if engine_type == "trino" else {}  # its default appends
    batches = {"event_time": "happened", "batch_size": "day", "begin": begin} | {
        "postgres": {"unique_key": "id"},
        "dbt-postgres": {"unique_key": "id"},
        "risingwave": {"unique_key": "id"},
        "spark": {"partition_by": "happened"},
        "bigquery": {"partition_by": {"field": "happened", "data_type": "timestamp", "granularity": "day"}},
    }.get(engine_type, {})
    models = {
        "table": model("table", events),
        "guarded": model("table", events),
        "view": model("view", events),
        "inlined": model("ephemeral", events),
        "ephemeral": model("table", f"select id, amount from {ref('inlined')}"),
        "append": model("incremental", events),
        "keyed": model("incremental", with_key, unique_key=unique_key, **merging),
        "microbatch": model(
            "incremental",
            f"select id, amount, happened from {source('events')}",
            incremental_strategy="microbatch",
            **batches,
        ),
        "materialized_view": model("materialized_view", events),
        **{name: model(*parts) for name, parts in _troubles(source, ref, pause).items()},
    }
    if engine_type == "rockset":  # refused when the graph loads
        del models["microbatch"]
    snapshot = (
        f"{{{{ config(unique_key='{unique_key}', strategy='check', check_cols=['amount']) }}}}{with_key}"
    )
    return {
        "models/dbt_project.yml": "name: contract\nprofile: contract\n",
        "models/models/sources.yml": f"""
            sources:
              - name: raw
                schema: {raw}
                tables: [{{name: events, config: {{event_time: happened}}}}, {{name: notes}}, {{name: batch}}]
        """,
        **{f"models/models/{name}.sql": text for name, text in models.items()},
        "models/snapshots/snapshot.sql": f"{{% snapshot snapshot %}}{snapshot}{{% endsnapshot %}}",
        "models/tests/no_21.sql": f"select id from {ref('guarded')} where amount = 21",
    }


def sqlx_files(raw, pause):
    def ref(name):
        return f'${{ref("{name}")}}'

    events = f"select id, amount from {ref('events')}"
    actions = {
        "table": ('type: "table"', events),
        "guarded": ('type: "table"', events),
        "view": ('type: "view"', events),
        "materialized_view": ('type: "view", materialized: true', events),
        "append": ('type: "incremental"', events),
        "keyed": ('type: "incremental", uniqueKey: ["id"]', events),
        "operation": (
            'type: "operations", hasOutput: true',
            f"create or replace table ${{self()}} as {events}",
        ),
        "no_21": ('type: "assertion"', f"select id from {ref('guarded')} where amount = 21"),
        **{name: (f'type: "{kind}"', sql) for name, (kind, sql) in _troubles(ref, ref, pause).items()},
        **dict.fromkeys(("events", "notes", "batch"), (f'type: "declaration", schema: "{raw}"', "")),
    }
    return {
        "models/workflow_settings.yaml": """
            dataformCoreVersion: 3.0.62
            defaultProject: contract
            defaultDataset: out
            defaultAssertionDataset: out
        """,
        **{
            f"models/definitions/{name}.sqlx": f"config {{ {config} }}\n{sql}"
            for name, (config, sql) in actions.items()
        },
    }
