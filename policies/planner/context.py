"""The read-only data that the components of one planner share."""

from collections.abc import Callable, Iterator

from policies.grid.forecasts import GridForecastCache, GridForecastModel
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.interface import PlannedCapacity, PlannerInputs
from policies.queueing.order import get_max_remaining_runtime
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job


def build_planned_capacity(job: Job, region: str, start: float, end: float) -> PlannedCapacity:
    spec = job.spec
    amounts = (amount * spec.replicas for amount in (spec.cpu, spec.memory, spec.gpu))
    return PlannedCapacity(spec.job, region, start, end, *amounts)


class PlannerContext:
    """The pool's records, the planner's inputs, and a cache of the objective forecast."""

    def __init__(self, state: PoolState, settings: PolicySettings, model: GridForecastModel | None) -> None:
        self.state, self.settings, self._model = state, settings, model
        self.adjust_objective: Callable[[float, ObjectiveForecast], None] | None = None  # modifies it in place
        self._forecasts: GridForecastCache | None = None
        self._objective: tuple[tuple[int, ...], ObjectiveForecast] | None = None
        self._nodes_version, self._rent_per_kwh = -1, 0.0
        self._regions: dict[str, None] = {}

    def configure(self, inputs: PlannerInputs) -> GridForecastCache:
        """Store `inputs`, whose `store` must be the same in every call. Return the forecasts of that store."""
        self.settings, self.store, self.power, self.power_limits, self.is_canary = inputs
        self._forecasts = self._forecasts or GridForecastCache(inputs.store, self._model)
        return self._forecasts

    def get_objective(self, now: float) -> ObjectiveForecast:
        """Return the forecast for every region that has had a node. A region's index never changes."""
        if self._nodes_version != self.state.nodes_version:
            self._read_nodes()
        rent = self._rent_per_kwh
        key = (int(now // self.settings.planner.slot), self.store.version, len(self._regions), bool(rent))
        if self._objective is None or self._objective[0] != key:
            assert self._forecasts
            self._objective = key, ObjectiveForecast(list(self._regions), self.store, self._forecasts, now, rent)
        if self.adjust_objective:
            self.adjust_objective(now, self._objective[1])
        return self._objective[1]

    def iterate_live_runs(self, now: float) -> Iterator[PlannedCapacity]:
        """Yield the capacity of each live attempt. The records may change between items."""
        for job in list(self.state.live_jobs.values()):
            end_time = job.placement_time + get_max_remaining_runtime(job, self.settings.scheduling.assumed_runtime)
            yield build_planned_capacity(job, job.region, job.placement_time, max(end_time, now + 1))

    def _read_nodes(self) -> None:
        nodes = self.state.schedulable_nodes.values()
        hourly_rent = sum(node.price_per_hour or 0 for node in nodes)
        curves = ((node, self.power.get_curve(node)) for node in nodes if hourly_rent)
        watts = sum(curve.watts_per_core * node.cpu + curve.watts_per_gpu * node.gpu for node, curve in curves)
        self._regions |= dict.fromkeys(node.region for node in nodes)
        self._nodes_version, self._rent_per_kwh = self.state.nodes_version, hourly_rent / (watts / 1000 or 1)
