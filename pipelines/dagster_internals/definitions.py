"""One op for many assets, and one job for a few of them."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import copy
from functools import cached_property
from typing import Any

from dagster import (
    AssetCheckEvaluation,
    AssetCheckKey,
    AssetCheckSpec,
    AssetKey,
    AssetsDefinition,
    AssetSelection,
    AssetSpec,
    BackfillPolicy,
    Config,
    In,
    JobDefinition,
    Nothing,
    OpExecutionContext,
    Out,
    RepositoryDefinition,
    in_process_executor,
    mem_io_manager,
    op,
)
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.assets.job.asset_job import (
    IMPLICIT_ASSET_JOB_NAME,
    build_asset_job,
    get_asset_graph_for_job,
)
from dagster._core.definitions.resource_annotation import TreatAsResourceParam
from dagster._record import replace
from dagster._utils.warnings import disable_dagster_warnings

from pipelines.dagster_internals.patches import OP_TAG, WINDOWS_KEY, install_patches

__all__ = ["IMPLICIT_ASSET_JOB_NAME", "AssetCheckEvaluation", "AssetGraph", "TreatAsResourceParam"]

# The values of OP_TAG. An op is standard if pipelines.toml alone gives the same one.
STANDARD, CUSTOMIZED = "standard", "customized"
# Dagster's default, and the one that the warm processes use. Any other is a choice of the team's.
USUAL_EXECUTORS = ("multi_or_in_process_executor", "in_process")


def _port(*parts: str) -> str:
    """A name for an op's input or output. Dagster's own can be invalid, or alike for two keys."""
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]', '_', parts[-1])}_{digest}"


class _GraphAssets(AssetsDefinition):
    """Keeps what Dagster would compute anew for each output, which costs the square of the op's size."""

    @cached_property
    def asset_and_check_keys(self) -> Set[AssetKey | AssetCheckKey]:
        return super().asset_and_check_keys

    @cached_property
    def check_specs_by_output_name(self) -> Any:
        return super().check_specs_by_output_name

    @staticmethod
    def dagster_internal_init(**fields: Any) -> AssetsDefinition:
        """Dagster makes every subset and every altered copy with this."""
        is_customized = fields["hook_defs"] or any(
            spec.partitions_def and WINDOWS_KEY not in spec.metadata for spec in fields["specs"]
        )
        if is_customized and fields["node_def"].tags[OP_TAG] == STANDARD:
            fields["node_def"] = node = copy(fields["node_def"])
            node._tags = {**node.tags, OP_TAG: CUSTOMIZED}
        if fields["is_subset"]:
            fields["check_specs_by_output_name"] = {
                port: _unless_it_could_cycle(spec, fields["selected_asset_keys"])
                for port, spec in fields["check_specs_by_output_name"].items()
            }
        with disable_dagster_warnings():
            return _GraphAssets(**fields)


def _unless_it_could_cycle(spec: AssetCheckSpec, built_here: Set[AssetKey]) -> AssetCheckSpec:
    """Dagster has all that reads an asset wait for its blocking checks, even what such a check reads."""
    could_cycle = spec.blocking and spec.additional_deps and spec.asset_key not in built_here
    return replace(spec, blocking=False) if could_cycle else spec


def subsettable_assets(
    name: str,
    specs: Sequence[AssetSpec],
    check_specs: Sequence[AssetCheckSpec],
    config: type[Config],
    compute: Callable[[Any], Iterator[Any]],
    *,
    pool: str | None = None,
    may_be_split: bool = False,
    is_customized: bool = False,
) -> AssetsDefinition:
    """Like `multi_asset`, for any table names, and with checks on the assets that it reads.

    Dagster splits an op around other assets that lie between its own. With `may_be_split`, the op has the
    inputs that order its parts.
    """
    install_patches()
    outputs = {_port(*spec.key.path): spec.key for spec in specs}
    own = set(outputs.values())
    checks = {
        _port(*spec.asset_key.path, spec.name): _unless_it_could_cycle(spec, own) for spec in check_specs
    }
    read: set[AssetKey] = {dep.asset_key for spec in specs for dep in spec.deps}
    read.update(spec.asset_key for spec in check_specs)
    read.update(dep.asset_key for spec in check_specs for dep in spec.additional_deps)
    inputs = {_port(*key.path): key for key in sorted(read if may_be_split else read - own)}

    @op(
        name=name,
        ins={port: In(Nothing) for port in inputs},
        out={port: Out(Nothing, is_required=False) for port in (*outputs, *checks)},
        config_schema=config.to_config_schema().as_field(),
        tags={OP_TAG: CUSTOMIZED if is_customized else STANDARD},
        pool=pool,
    )
    def run(context: OpExecutionContext):  # type: ignore[no-untyped-def]
        yield from compute(context)

    return _GraphAssets(
        node_def=run,
        specs=specs,
        keys_by_input_name=inputs,
        keys_by_output_name=outputs,
        check_specs_by_output_name=checks,
        can_subset=True,
        backfill_policy=BackfillPolicy.single_run() if any(spec.partitions_def for spec in specs) else None,
    )


def job_of(assets: Sequence[AssetsDefinition], name: str) -> JobDefinition:
    """A job that costs time in proportion to `assets`, where a subset costs that of the whole graph."""
    return build_asset_job(
        name=name,
        asset_graph=AssetGraph.from_assets(assets),
        allow_different_partitions_defs=False,
        executor_def=in_process_executor,
        resource_defs={"io_manager": mem_io_manager},
    )


def job_of_selection(
    assets: Sequence[AssetsDefinition],
    specs: Sequence[AssetSpec],
    keys: Sequence[AssetKey],
    checks: Sequence[AssetCheckKey],
    name: str,
    resources: Mapping[str, Any],
) -> JobDefinition:
    """Like `job_of`, for a part of `assets`. `specs` describe others that they read."""
    whole = AssetGraph.from_assets([*assets, *(AssetsDefinition(specs=[spec]) for spec in specs)])
    selected = AssetSelection.assets(*keys).without_checks() | AssetSelection.checks(*checks)
    return build_asset_job(
        name=name,
        asset_graph=get_asset_graph_for_job(whole, selected),
        allow_different_partitions_defs=False,
        executor_def=in_process_executor,
        resource_defs=resources,
    )


def is_standard(repository: RepositoryDefinition) -> bool:
    """Whether a warm process would run our ops as this code location does."""
    ours = filter(is_graph_op, repository.asset_graph.assets_defs)
    if any(assets.node_def.tags[OP_TAG] != STANDARD for assets in ours):
        return False
    has_job = repository.has_job(IMPLICIT_ASSET_JOB_NAME)
    return not has_job or repository.get_job(IMPLICIT_ASSET_JOB_NAME).executor_def.name in USUAL_EXECUTORS


def is_graph_op(assets: AssetsDefinition) -> bool:
    return assets.is_executable and OP_TAG in assets.node_def.tags
