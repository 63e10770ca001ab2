"""Which columns each column comes from, through dbt, transfers and SQLX."""
