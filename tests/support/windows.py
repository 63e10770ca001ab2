"""A project with windowed models over one table of events, whose windows are counted back from today."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import tomlkit

from pipelines.core.report import Listener
from pipelines.core.requests import backfill_request, build_request, sync_request
from pipelines.core.window_plan import WindowState
from pipelines.core.windows import Span
from pipelines.execution.executor import execute
from pipelines.state.records import StepRecords
from tests.support.samples import SQLX_SETTINGS

DAYS = 6  # the models begin this many days ago
EVENTS = "{{ source('raw', 'events') }}"
SOURCES = """
sources:
  - name: raw
    tables: [{name: events, config: {event_time: happened}}, {name: rates}]
"""
NOT_NULL = "models: [{name: daily, columns: [{name: amount, data_tests: [not_null]}]}]"
IN_WINDOW = (
    "{% if model.batch %} where happened >= '{{ model.batch.event_time_start }}' "
    "and happened < '{{ model.batch.event_time_end }}' {% endif %}"
)


def day(ago):
    return str(datetime.now(UTC).date() - timedelta(ago))


def each(labels, *models):
    return dict.fromkeys(models, labels)


def config(**settings):
    settings = {"materialized": "incremental", "event_time": "happened", "begin": day(DAYS), **settings}
    return f"{{{{ config({', '.join(f'{name}={value!r}' for name, value in settings.items())}) }}}}\n"


def sqlx(query, kind="DATETIME", tags=()):
    tags = [
        "window:day",
        "window_column:happened",
        f"window_begin:{day(DAYS)}",
        "window_input:events.happened",
        *tags,
    ]
    return f"""config {{ type: "incremental", tags: {tags} }}
pre_operations {{
  DECLARE window_start {kind} DEFAULT CAST('2000-01-01' AS {kind});
  DECLARE window_end {kind} DEFAULT CAST(CURRENT_TIMESTAMP() AS {kind});
}}
{query} WHERE happened >= window_start AND happened < window_end"""


def flags_of(workspace, model):
    """The labels of the windows that are out of date, by the reason."""
    node = workspace.graph.nodes[f"db/mart/{model}"]
    record = StepRecords(workspace, workspace.names(create=False)).read([node])[node]
    found = {}
    for number, flag in sorted(WindowState.of(record.windows).flagged.items()):
        found.setdefault(str(flag), []).append(node.windows.label(number))
    return found


class Windows(Listener):
    """A run returns the labels of the windows that it wrote, by model."""

    def __init__(self, project, engine, time_type="timestamp"):
        self.project, self.engine, self.lines = project, engine, []
        self.config = {
            "engines": {"db": engine},
            "projects": {"shop": {"path": "shop", "engine": "db", "schema": "mart"}},
        }
        if engine["type"] != "duckdb":
            self.config["env"], project.env = {"prod": {}}, "prod"
        self.write({"shop/dbt_project.yml": "name: shop", "shop/models/sources.yml": SOURCES})
        self.sql("create schema raw")
        self.sql(f"create table raw.events (id int, happened {time_type}, amount int)")
        self.sql("create table raw.rates as select 1 as rate")

    def write(self, files):
        self.project.write({"pipelines.toml": tomlkit.dumps(self.config), **files})
        return self

    def microbatch(self, query=f"select * from {EVENTS}", **settings):
        key = {"unique_key": "id"} if self.engine["type"] == "postgres" else {}
        return (
            config(**{"incremental_strategy": "microbatch", "batch_size": "day", **key, **settings}) + query
        )

    def models(self, **models):
        return self.write({f"shop/models/{name}.sql": text for name, text in models.items()})

    def with_sqlx(self, **tables):
        self.config["projects"]["reports"] = {"path": "reports", "engine": "db"}
        files = {f"reports/definitions/{name}.sqlx": text for name, text in tables.items()}
        files["reports/definitions/events.sqlx"] = (
            'config { type: "declaration", schema: "raw", name: "events" }'
        )
        settings = SQLX_SETTINGS.replace("reports", "mart")
        return self.write({"reports/workflow_settings.yaml": settings, **files})

    def sql(self, query):
        return [tuple(row.values()) for row in self.project.sql("db", query)]

    def add(self, *events):
        """Each is an id, how many days ago it happened, and perhaps an amount."""
        rows = (
            f"({id_}, '{day(ago)} 00:00:01+00', {amount[0] if amount else 1})" for id_, ago, *amount in events
        )
        self.sql(f"insert into raw.events values {', '.join(rows)}")

    def ids(self, model):
        return [id_ for (id_,) in self.sql(f"select id from mart.{model} order by id")]

    def run(self, request):
        self.written, self.lines = {}, []
        self.report = execute(self.project.workspace, request, listener=self)
        return {name: sorted(labels) for name, labels in self.written.items() if labels}

    def sync(self, ok=True, **changes):
        written = self.run(replace(sync_request(self.project.workspace.graph), **changes))
        assert self.report.ok == ok, self.report.failed
        return written

    def build(self, start=None, end=None, ok=True, full_refresh=False):
        graph = self.project.workspace.graph
        written = self.run(
            backfill_request(graph, build_request(graph, full_refresh=full_refresh), Span.parse(start, end))
        )
        assert self.report.ok == ok, self.report.failed
        return written

    def flags(self, model):
        return flags_of(self.project.workspace, model)

    def log(self, line):
        self.lines.append(line)

    def windows_built(self, node, built):
        self.written.setdefault(node.relation.name, []).extend(node.windows.label(n) for n in built.windows)

    built = windows_built
