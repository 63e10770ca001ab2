"""dbt-bigquery projects on DuckDB: dbt-bigquery's own macros write the SQL, and `googlesql` translates it."""
