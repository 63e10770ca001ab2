"""The code location that workspace.yaml and `pipelines dev` load."""

from dagster import Definitions, in_process_executor

from pipelines.definitions import load_definitions

defs = load_definitions(sources="all")
if defs.executor is None:  # a run has few steps, so a process for each would only add its start-up time
    defs = Definitions.merge(defs, Definitions(executor=in_process_executor))
