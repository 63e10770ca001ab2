"""The example's own Dagster definitions. `definitions` in pipelines.toml makes them a part of the graph."""

import dagster as dg

from pipelines.resources import Tables


@dg.asset(deps=[["warehouse", "reporting", "carrier_scorecard"]], code_version="1", group_name="bulletins")
def delay_bulletin(tables: Tables) -> dg.MaterializeResult:
    """A few lines for travellers, on the airlines that are least often on time."""
    worst = tables.query(
        "warehouse",
        "SELECT airline, on_time_percent FROM reporting.carrier_scorecard ORDER BY 2, 1 LIMIT 3",
    )
    text = "\n".join(
        f"- {row['airline']} is on time for {row['on_time_percent']}% of flights." for row in worst
    )
    return dg.MaterializeResult(metadata={"bulletin": dg.MetadataValue.md(text)})


defs = dg.Definitions(assets=[delay_bulletin])
