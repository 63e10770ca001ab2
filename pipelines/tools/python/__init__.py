"""A team's own Dagster definitions, as a part of the graph. Dagster runs them, so there is no builder."""
