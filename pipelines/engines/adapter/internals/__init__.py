"""The only part of this engine that imports dbt.

It uses dbt-adapters without dbt-core, and so needs none of the globals that a running dbt project has
swapped in (see core/turns.py). A lease can be renewed while any project holds its turn.
"""
