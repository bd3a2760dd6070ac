"""Node eligibility: the hard constraints that depend only on a node's spec. Used by the placer and the solver."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from policies.contract.events import JobSubmitted, NodeUp
from policies.placement.kernels import Bools, Ints
from policies.settings.queue_validation import is_within_queue

MAX_CACHED_MASKS = 512


class EligibilityConstraints(NamedTuple):
    tier: str | None
    regions: tuple[str, ...] | None  # None allows every region
    spot: bool  # whether spot nodes are allowed
    queue: str | None
    gpu_models: tuple[str, ...] | None  # matched in any letter case
    gpu_memory: int  # minimum bytes per device
    selector: tuple[tuple[str, str], ...]


class EncodedColumn:
    """One optional string per node, stored as integer codes. None has code 0."""

    def __init__(self, values: list[str | None]) -> None:
        self._codes_by_value = codes = dict[str | None, int]({None: 0})
        self.codes: Ints = np.array([codes.setdefault(value, len(codes)) for value in values], np.int64)

    def match_values(self, *values: str) -> Bools:
        """Return a mask of the nodes whose value is one of `values`."""
        return np.isin(self.codes, [self._codes_by_value.get(value, -1) for value in values])


def can_use_spot(spec: JobSubmitted) -> bool:
    return spec.pausable and spec.tier != "gold"


class NodeEligibility:
    """Evaluates constraints on `specs`. Results are cached, so create a new instance after a spec changes."""

    def __init__(self, specs: Sequence[NodeUp]) -> None:
        self._specs = specs
        self._labels: dict[str, EncodedColumn] = {}
        self._masks: dict[EligibilityConstraints, Bools] = {}

    def get_mask(self, constraints: EligibilityConstraints) -> Bools:
        """Return a mask of the nodes that satisfy all `constraints`. The caller must not modify it."""
        if (mask := self._masks.get(constraints)) is None:
            if len(self._masks) >= MAX_CACHED_MASKS:
                del self._masks[next(iter(self._masks))]
            mask = self._masks[constraints] = np.ones(len(self._specs), np.bool_)
            for _, passes in self.apply_filters(constraints):
                mask &= passes
        return mask

    def apply_filters(self, constraints: EligibilityConstraints) -> Iterator[tuple[str, Bools]]:
        """Yield the name of each filter that `constraints` activate, and a mask of the nodes that pass it."""
        if constraints.regions is not None:
            yield "regions", self._regions.match_values(*constraints.regions)
        if constraints.gpu_models:
            yield "gpu_models", self._gpu_models.match_values(*map(str.casefold, constraints.gpu_models))
        if constraints.gpu_memory:
            yield "gpu_memory", self._gpu_memory >= constraints.gpu_memory
        for key, value in constraints.selector:
            yield "selector", self.get_label(key).match_values(value)
        if not constraints.spot:
            yield "spot", self._is_on_demand
        if restricted := self._restricted_nodes:
            passes = np.ones(len(self._specs), np.bool_)
            passes[list(restricted)] = [_is_accepted_by_node(spec, constraints) for spec in restricted.values()]
            yield "reserved", passes

    def get_label(self, key: str) -> EncodedColumn:
        if key not in self._labels:
            self._labels[key] = EncodedColumn([spec.labels.get(key) for spec in self._specs])
        return self._labels[key]

    @cached_property
    def _regions(self) -> EncodedColumn:
        return EncodedColumn([spec.region for spec in self._specs])

    @cached_property
    def _gpu_models(self) -> EncodedColumn:
        return EncodedColumn([spec.gpu_model and spec.gpu_model.casefold() for spec in self._specs])

    @cached_property
    def _gpu_memory(self) -> Ints:
        return np.array([spec.gpu_memory or 0 for spec in self._specs], np.int64)

    @cached_property
    def _is_on_demand(self) -> Bools:
        return np.array([not spec.spot for spec in self._specs], np.bool_)

    @cached_property
    def _restricted_nodes(self) -> dict[int, NodeUp]:
        return {index: spec for index, spec in enumerate(self._specs) if is_restricted(spec)}


def is_restricted(spec: NodeUp) -> bool:
    """Return whether the node `spec` accepts only some queues, tiers or selectors."""
    return bool(spec.queues or spec.tiers or spec.selector_prefix)


def _is_accepted_by_node(node: NodeUp, constraints: EligibilityConstraints) -> bool:
    if (node.tiers and constraints.tier not in node.tiers) or not node.accepts_selector(constraints.selector):
        return False
    return not node.queues or any(is_within_queue(constraints.queue or "", queue) for queue in node.queues)
