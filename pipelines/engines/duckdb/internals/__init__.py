"""Uses of dbt-duckdb's private APIs that the engine needs without a dbt project."""
