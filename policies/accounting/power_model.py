"""Estimates a job's power draw and its share of a node's hourly price."""

import re
from functools import lru_cache
from typing import NamedTuple

from policies.accounting.draw_history import DrawPredictor
from policies.contract.events import JobSubmitted, NodeUp
from policies.state.pool import PoolState
from policies.state.records import Job

# The median at full load of SPECpower_ssj2008 servers from 2019 to 2022, idle draw included.
WATTS_PER_CORE = 7.25
# The vendors' power limits; for the SXM module where a model has several form factors.
GPU_WATTS = {
    "B200": 1000, "H200": 700, "H100": 700, "A100": 400, "L40S": 350, "L40": 300, "A40": 300, "V100": 300,
    "P100": 250, "A30": 165, "A10": 150, "L4": 72, "T4": 70,
}  # fmt: skip
DEFAULT_GPU_WATTS = 300
IDLE_GPU_SHARE = 0.15  # of a GPU's power limit, drawn at zero utilization
_GPU_MODEL = re.compile(rf"(?<![A-Z0-9])({'|'.join(GPU_WATTS)})(?!\d)")

MIN_SAMPLE_COUNT = 20
MIN_LOAD_VARIANCE = 0.05**2  # a constant load does not determine a slope
DECAY_PER_SAMPLE = 0.999  # of the regression's weights
REFIT_INTERVAL_SAMPLES = 20


class PowerReading(NamedTuple):
    """A node's latest `cpu`, `watts` and `gpu` metrics. Each is None if it has no recent sample."""

    node: str
    cpu: float | None
    watts: float | None
    gpu: float | None = None


class PowerCurve(NamedTuple):
    """A job is charged for its draw above `idle_watts`. If that is unknown it is 0, and the full draw is charged."""

    idle_watts: float
    watts_per_core: float
    watts_per_gpu: float
    source: str  # measured or modelled

    def compute_gpu_watts(self, utilization: float | None) -> float:
        """Return the draw of one GPU at `utilization`, or at full load if that is None."""
        idle_share = 0.0 if self.idle_watts else IDLE_GPU_SHARE
        return self.watts_per_gpu * (1.0 if utilization is None else idle_share + (1 - idle_share) * utilization)


class _PowerRegression:
    """An exponentially weighted linear regression of watts on load."""

    def __init__(self) -> None:
        self.count = 0
        self._weight = self._load = self._watts = self._variance = self._covariance = 0.0

    def add_sample(self, load: float, watts: float) -> None:
        self.count += 1
        self._weight = DECAY_PER_SAMPLE * self._weight + 1
        load_deviation = load - self._load
        self._load += load_deviation / self._weight
        self._watts += (watts - self._watts) / self._weight
        self._variance = DECAY_PER_SAMPLE * self._variance + load_deviation * (load - self._load)
        self._covariance = DECAY_PER_SAMPLE * self._covariance + load_deviation * (watts - self._watts)

    def get_coefficients(self) -> tuple[float, float] | None:
        """Return the idle watts and the additional watts at full load, or None if the samples are insufficient."""
        if self.count < MIN_SAMPLE_COUNT or self._variance < MIN_LOAD_VARIANCE * self._weight or self._covariance <= 0:
            return None
        slope = self._covariance / self._variance
        return max(self._watts - slope * self._load, 0.0), slope


class PowerModel:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self.history = DrawPredictor(state)
        self._regressions: dict[str, _PowerRegression] = {}
        self._gpu_regressions: dict[str, _PowerRegression] = {}  # of watts on GPU load alone
        self._curves: dict[str, tuple[NodeUp, PowerCurve]] = {}

    def observe_watts(self, name: str, cpu_load: float, watts: float, gpu_load: float | None = None) -> None:
        """Add a sample of the node `name`. Without `gpu_load`, its allocated GPUs are assumed to be fully used."""
        node = self._state.nodes.get(name)
        if node is None or node.spec is None or not 0 < watts < 1e7:
            return
        if name not in self._regressions and len(self._regressions) > 2 * len(self._state.nodes):
            self._regressions = {
                name: regression for name, regression in self._regressions.items() if name in self._state.nodes
            }
            self._gpu_regressions = {
                name: fit for name, fit in self._gpu_regressions.items() if name in self._regressions
            }
        spec = node.spec
        gpus = self.count_allocated_gpus(spec) if gpu_load is None else gpu_load * spec.gpu
        cpu_watts, gpu_watts = WATTS_PER_CORE * spec.cpu, _get_gpu_watts(spec)
        regression = self._regressions.setdefault(name, _PowerRegression())
        load = (cpu_watts * cpu_load + gpu_watts * gpus) / (cpu_watts + gpu_watts * spec.gpu or 1)
        regression.add_sample(load, watts)
        self._gpu_regressions.setdefault(name, _PowerRegression()).add_sample(gpus / (spec.gpu or 1), watts)
        if regression.count % REFIT_INTERVAL_SAMPLES == 0:
            self._curves.pop(name, None)

    def count_allocated_gpus(self, node: NodeUp) -> float:
        jobs = self._state.jobs_by_node.get(node.node, {}).values()
        return sum(get_gpu_share(job.spec, node) for job in jobs for slot in job.slots if slot.node == node.node)

    def get_curve(self, node: NodeUp) -> PowerCurve:
        cached = self._curves.get(node.node)
        if cached is None or cached[0] is not node:
            if len(self._curves) > 2 * len(self._state.nodes) + 100:
                self._curves.clear()
            cached = self._curves[node.node] = node, self._build_curve(node)
        return cached[1]

    def estimate_draw(self, spec: JobSubmitted, cores: float, nodes: list[NodeUp]) -> tuple[float, str]:
        """Return the expected total watts of one replica of `spec` on each of `nodes`, and the source of that value.

        The value is for a run with no GPU power limit, and comes from earlier measured runs if there are any.
        """
        if spec.watts is not None or not self._state.draws:
            return self.model_draw(spec, cores, nodes)
        watts, source = 0.0, "measured"
        for node in nodes:
            if (ratio := self.history.predict_mean_ratio(spec, node)) is None:
                node_watts, node_source = self.model_draw(spec, cores, [node])
            else:
                node_watts, node_source = ratio * compute_nominal_watts(spec, node), "modelled"
            watts, source = watts + node_watts, source if node_source == "measured" else "modelled"
        return watts, source

    def predict_ratio(self, spec: JobSubmitted, node: NodeUp) -> float:
        """Return the factor from the draw of `spec` on the curve of `node` to its predicted draw."""
        modelled_watts = self.model_draw(spec, spec.cpu, [node])[0] if self._state.draws else 0.0
        return self.estimate_draw(spec, spec.cpu, [node])[0] / modelled_watts if modelled_watts else 1.0

    def predict_max_draw(self, spec: JobSubmitted, nodes: list[NodeUp]) -> float | None:
        """Return an upper bound on the total watts from finished runs with the name of `spec`, or None."""
        watts = 0.0
        for node in nodes:
            if (ratio := self.history.predict_max_ratio(spec, node)) is None:
                return None
            watts += ratio * compute_nominal_watts(spec, node)
        return watts if spec.watts is None else max(watts, spec.watts * len(nodes))

    def model_draw(
        self, spec: JobSubmitted, cores: float, nodes: list[NodeUp], gpu_utilization: float | None = None
    ) -> tuple[float, str]:
        """Like `estimate_draw`, from only the job's `watts` or the curves of `nodes`."""
        if spec.watts is not None:
            return spec.watts * len(nodes), "stated"
        watts, source, uses_gpu = 0.0, "measured", spec.gpu or spec.gpu_memory
        for node in nodes:
            curve = self.get_curve(node)
            gpu_watts = (
                get_gpu_share(spec, node) * curve.compute_gpu_watts(gpu_utilization) if uses_gpu and node.gpu else 0.0
            )
            watts += cores * curve.watts_per_core + gpu_watts
            source = source if curve.source == "measured" else "modelled"
        return watts, source

    def list_job_nodes(self, job: Job) -> list[NodeUp]:
        return [self._state.get_node_spec(slot.node) for slot in job.slots]

    def _build_curve(self, node: NodeUp) -> PowerCurve:
        default_watts = WATTS_PER_CORE * node.cpu + _get_gpu_watts(node) * node.gpu or 1.0
        coefficients = self._regressions[node.node].get_coefficients() if node.node in self._regressions else None
        # A fit to CPU load alone says nothing about the GPUs, and would understate their draw.
        if coefficients and node.gpu and self._gpu_regressions[node.node].get_coefficients() is None:
            coefficients = None
        if coefficients and (node.watts_idle is None or node.watts_max is None):
            (idle_watts, dynamic_watts), source = coefficients, "measured"
        else:
            idle_watts, source = node.watts_idle or 0.0, "modelled"
            default_dynamic_watts = max(default_watts - idle_watts, default_watts / 2)
            dynamic_watts = default_dynamic_watts if node.watts_max is None else node.watts_max - idle_watts
        per_core, per_gpu = (watts * dynamic_watts / default_watts for watts in (WATTS_PER_CORE, _get_gpu_watts(node)))
        return PowerCurve(idle_watts, per_core, per_gpu, source)


@lru_cache(256)
def _get_model_watts(gpu_model: str | None) -> float:
    match = _GPU_MODEL.search((gpu_model or "").upper())
    return GPU_WATTS[match[1]] if match else DEFAULT_GPU_WATTS


def _get_gpu_watts(node: NodeUp) -> float:
    return node.gpu_power_limit_range[1] if node.gpu_power_limit_range else _get_model_watts(node.gpu_model)


def compute_nominal_watts(spec: JobSubmitted, node: NodeUp) -> float:
    """Return the draw of one replica of `spec` from the tables alone. Stored draw ratios are relative to it."""
    return WATTS_PER_CORE * spec.cpu + get_gpu_share(spec, node) * _get_model_watts(node.gpu_model)


def get_gpu_share(spec: JobSubmitted, node: NodeUp) -> float:
    return spec.gpu or (spec.gpu_memory / node.gpu_memory if spec.gpu_memory and node.gpu_memory else 0.0)


def compute_hourly_rent(spec: JobSubmitted, nodes: list[NodeUp]) -> float:
    """Return the hourly rent of one replica of `spec` on each of `nodes`, by dominant resource share."""
    rent = 0.0
    for node in nodes:
        if node.price_per_hour:
            gpu_share = get_gpu_share(spec, node) / (node.gpu or 1)
            shares = spec.cpu / (node.cpu or 1), spec.memory / (node.memory or 1), gpu_share
            rent += node.price_per_hour * max(shares)
    return rent
