"""Probes that build a project twice, as `pipelines sync` does, and look at the rows."""

from pipelines.probes.probe import expect, require, require_ok
from pipelines.probes.projects import Project
from pipelines.probes.scratch import Scratch

FIRST = [(1, 10), (2, 20), (4, 40)]
SECOND = [(1, 10), (2, 21), (3, 30)]  # one row is updated, one is new and one is gone
MERGED = [*SECOND, (4, 40)]


def keyed_incremental(tool: type[Project], scratch: Scratch) -> None:
    """The second build updates a row, adds one, keeps the one that its source lost, and leaves no table."""
    engine, project = scratch.engine, tool(scratch, "keyed")
    _add_keyed_incremental(project, project.name)
    _build_first(project)
    tables = engine.tables(scratch.schema)

    project.fill_source(SECOND)
    require_ok(project.sync())
    expect("The rows after the second build", scratch.amounts(project.name), _keyed(scratch))
    # Only the model's own count, as renewing the claim on the scratch schema may add a table too.
    left = [name for name in engine.tables(scratch.schema) if project.name in name and name not in tables]
    expect("Temporary tables left behind", left, [])


def checked_publish(tool: type[Project], scratch: Scratch) -> str:
    """A build that fails its check is held back exactly where the engine's capabilities say so."""
    project = tool(scratch, "checked")
    names = {"table": project.name, "incremental": f"{project.name}_incremental"}
    project.model(names["table"], "table", f"SELECT id, amount FROM {project.ref(project.source)}")
    _add_keyed_incremental(project, names["incremental"])
    for name in names.values():
        project.check(f"{name}_check", f"SELECT id FROM {project.ref(name)} WHERE amount = 21")
    _build_first(project)

    project.fill_source(SECOND)
    report = project.sync()
    verdicts = [ran.verdict for ran in report.checks.values() if not ran.verdict.errored]
    if len(verdicts) < len(names):
        require_ok(report)  # it has the error that kept a check from running
    expect("The rows that each check found", [verdict.failing_rows for verdict in verdicts], [1, 1])
    held = [kind for kind in names if kind in scratch.engine.capabilities.holds_back]
    for (kind, name), published in zip(names.items(), (SECOND, _keyed(scratch)), strict=True):
        expect(
            f"The {kind}'s rows after a bad build",
            scratch.amounts(name),
            FIRST if kind in held else published,
        )
        expect(f"Whether the bad {kind} was refused", scratch.key(name) in report.failed, kind in held)
    return " ".join(
        f"A bad {kind} is {'held back' if kind in held else 'reported after the write'}." for kind in names
    )


def swap(tool: type[Project], scratch: Scratch) -> None:
    """An edit replaces a model, and the view that reads it follows."""
    project = tool(scratch, "swapped")
    streaming = scratch.engine.capabilities.self_updating_views
    kind, reader_kind = ("materialized_view", "materialized_view") if streaming else ("table", "view")
    reader, source = f"{project.name}_reader", project.ref(project.source)
    project.model(project.name, kind, f"SELECT id, amount FROM {source}")
    project.model(reader, reader_kind, f"SELECT id, amount FROM {project.ref(project.name)}")
    _build_first(project)
    expect("The dependant's rows", scratch.amounts(reader), FIRST)

    project.model(project.name, kind, f"SELECT id, amount + 1 AS amount FROM {source}")
    report = project.sync()
    require_ok(report)
    require(scratch.key(project.name) in report.built, "The edited model was not built again.")
    expect("The dependant's rows after the swap", scratch.amounts(reader), [(1, 11), (2, 21), (4, 41)])


def _keyed(scratch: Scratch) -> list[tuple[int, int]]:
    """The rows of a keyed incremental after its second build. Some dbt adapters ignore the key."""
    return sorted(FIRST + SECOND) if scratch.engine.capabilities.appends_by_default else MERGED


def _add_keyed_incremental(project: Project, name: str) -> None:
    engine = project.scratch.engine
    key = engine.capabilities.only_merge_key
    columns = f"CAST(id AS {engine.text_type}) AS {key}, id, amount" if key else "id, amount"
    project.model(name, "incremental", f"SELECT {columns} FROM {project.ref(project.source)}", key or "id")


def _build_first(project: Project) -> None:
    project.fill_source(FIRST)
    require_ok(project.sync())
    expect("The rows after the first build", project.scratch.amounts(project.name), FIRST)
