"""Estimates GPU fragmentation from the distribution of recent GPU requests."""

from collections import Counter

import numpy as np

from policies.placement import kernels as k
from policies.placement.kernels import MILLIS_PER_GPU, TABLE_STEPS, Floats
from policies.placement.node_arrays import NodeArrays
from policies.placement.resource_request import ResourceRequest

# The probability that packing stops: at each step on one GPU, and when a job's CPU or memory does not fit the node.
DEVICE_STOP_PROBABILITY = 0.005
MISFIT_STOP_PROBABILITY = 0.2
REPRICE_INTERVAL_JOBS = 16
HALF_LIFE_JOBS = 16_384  # request counts are halved after this many GPU jobs


class GpuFragmentationModel:
    """Lookup tables of expected unusable GPU capacity, in thousandths.

    `device_waste[r]` is the waste on a GPU with r thousandths free. `stranded_gpu[c, m, g]` is the waste on g free GPUs
    for lack of CPU or memory. `model_prices` penalize GPU models that other jobs require.
    """

    def __init__(self, node_arrays: NodeArrays, is_learning: bool) -> None:
        self._node_arrays, self._is_learning = node_arrays, is_learning
        self.device_waste = np.zeros(MILLIS_PER_GPU + 1)
        self.stranded_gpu = np.zeros((TABLE_STEPS + 2, TABLE_STEPS + 2, 2))
        self.table_scale = np.ones(2)  # table steps per millicore and per byte
        self.model_prices = np.zeros(1)
        self._shape_counts: dict[tuple[int, int, int], float] = {}
        self._demand_by_models: dict[tuple[str, ...] | None, float] = {}
        self._job_count = self._next_rebuild_count = 0
        self._version = -1
        self._largest_node = (0, 0, 0)

    def observe_request(self, request: ResourceRequest) -> None:
        if not (request.gpu_millis and self._is_learning):
            return
        if request.gpu_millis <= MILLIS_PER_GPU:
            shape = request.cpu_millis, request.memory_bytes, request.gpu_millis
            self._shape_counts[shape] = self._shape_counts.get(shape, 0) + 1
        models = request.constraints.gpu_models
        self._demand_by_models[models] = self._demand_by_models.get(models, 0) + request.gpu_millis * request.replicas
        self._job_count += 1
        if self._job_count % HALF_LIFE_JOBS == 0:
            self._shape_counts = {shape: count / 2 for shape, count in self._shape_counts.items() if count > 0.1}
            self._demand_by_models = {
                models: amount / 2 for models, amount in self._demand_by_models.items() if amount > 100
            }
        if self._job_count % REPRICE_INTERVAL_JOBS == 1 and (models or len(self._demand_by_models) > 1):
            self._update_model_prices()

    def refresh_tables(self) -> None:
        """Rebuild the tables if they are stale. Call this before reading them."""
        node_arrays = self._node_arrays
        if self._version != node_arrays.version:
            self._version = node_arrays.version
            self._update_model_prices()
            largest = (
                int(node_arrays.nodes[k.CPU].max()),
                max(spec.memory for spec in node_arrays.specs),
                node_arrays.devices.shape[1],
            )
            if largest != self._largest_node:
                self._largest_node, self._next_rebuild_count = largest, 0
        if self._job_count >= self._next_rebuild_count:
            self._next_rebuild_count = self._job_count + min(self._job_count + 1, HALF_LIFE_JOBS)
            self.table_scale = TABLE_STEPS / np.maximum(self._largest_node[:2], 1)
            self.device_waste = self._compute_device_waste()
            self.stranded_gpu = self._compute_stranded_gpu(self._largest_node[2] if self._is_learning else 0)
            node_arrays.scores[[k.WASTE, k.BLOCK_COST]] = np.nan

    def _compute_device_waste(self) -> Floats:
        waste, frequency = np.zeros(MILLIS_PER_GPU + 1), np.zeros(MILLIS_PER_GPU + 1)
        for (_, _, gpu), count in self._shape_counts.items():
            frequency[gpu] += count / self._get_total_weight()
        if self._shape_counts:
            fit_probability = frequency.cumsum()
            for free in range(1, MILLIS_PER_GPU + 1):
                refill_waste = frequency[1 : free + 1] @ waste[free - 1 :: -1]
                waste[free] = (DEVICE_STOP_PROBABILITY * free + refill_waste) / (
                    DEVICE_STOP_PROBABILITY + fit_probability[free]
                )
        return waste

    def _get_total_weight(self) -> float:
        return min(self._job_count, 2 * HALF_LIFE_JOBS)

    def _compute_stranded_gpu(self, gpu_count: int) -> Floats:
        size = TABLE_STEPS + 2
        table = np.zeros((gpu_count + 2, size, size))
        weights: Counter[tuple[int, int]] = Counter()
        for (cpu, memory, gpu), count in self._shape_counts.items():
            replicas_per_gpu = MILLIS_PER_GPU // gpu  # a fractional request is scaled up to one GPU
            cell = np.minimum(
                np.round(self.table_scale * (cpu * replicas_per_gpu, memory * replicas_per_gpu)), TABLE_STEPS
            )
            weights[int(cell[0]), int(cell[1])] += count / replicas_per_gpu  # type: ignore[assignment]
        if total := weights.total():
            fit_probability = np.zeros((size, size))
            for (cpu_step, memory_step), weight in weights.items():
                fit_probability[cpu_step:, memory_step:] += weight / total
            stop_probability = np.maximum(1 - fit_probability, 0) * MISFIT_STOP_PROBABILITY
            for free in range(1, gpu_count + 2):
                for (cpu_step, memory_step), weight in weights.items():
                    table[free, cpu_step:, memory_step:] += (
                        weight / total * table[free - 1, : size - cpu_step, : size - memory_step]
                    )
                table[free] = (table[free] + stop_probability * free * MILLIS_PER_GPU) / (
                    fit_probability + stop_probability
                )
        return np.ascontiguousarray(table.transpose(1, 2, 0))

    def _update_model_prices(self) -> None:
        """Set each model's price to the expected fraction of its free GPUs that jobs restricted to it will need."""
        nodes, models = self._node_arrays.nodes, self._node_arrays.model_indexes
        free = np.bincount(nodes[k.MODEL], nodes[k.FREE_GPU] * nodes[k.SCHEDULABLE], len(models) + 1)
        prices, scale = np.zeros(len(free)), free.sum() / (sum(self._demand_by_models.values()) + 1)
        for requested_models, amount in self._demand_by_models.items():
            if requested_models:
                indexes = list({models[model] for model in requested_models if model in models})
                prices[indexes] += amount * scale / (free[indexes].sum() + 1)
        self.model_prices = np.minimum(prices, 1.0)
