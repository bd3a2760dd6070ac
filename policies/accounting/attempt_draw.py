"""The draw of a placed attempt: over time for the ledger, and as an upper bound for hard limits.

The sources are, in order of precedence: the attempt's readings, the job's `watts`, its measured utilization, earlier
runs with its name, and the node's power curve.
"""

from collections import defaultdict

from policies.accounting.power_model import PowerModel, compute_nominal_watts, get_gpu_share
from policies.contract.events import NodeUp
from policies.contract.values import MINUTE, format_duration
from policies.state.attempt_energy import ALL_REPLICAS, MIN_READING_SECONDS, count_readings, open_meter
from policies.state.energy_records import WATT_SECONDS_PER_KWH, AttemptMeter, PowerInterval, PowerSegment
from policies.state.pool import PoolState
from policies.state.records import Job

MIN_MEASURED_SECONDS = 30.0  # of one replica; a shorter measurement predicts nothing
MIN_BINDING_SHARE = 0.8  # a replica that draws less than this share of its GPUs' limits is not slowed by them
IDLE_GPU_UTILIZATION = 0.05
MIN_IDLE_SECONDS = 5 * MINUTE  # many jobs load data for some minutes before they use the GPU


class AttemptDraws:
    def __init__(self, state: PoolState, power: PowerModel) -> None:
        self._state, self._power = state, power
        self.limits_apply_without_readings = True  # False in a simulation, where only a job with a profile is slowed
        # By live job: the sum and count of the utilization samples that its nodes' `gpu` metric gave.
        self._node_samples: dict[str, tuple[float, int]] = {}

    def observe_gpu_load(self, node: NodeUp, gpu_load: float) -> None:
        """Attribute `gpu_load`, the mean utilization of all GPUs of `node`, to its allocated GPUs equally."""
        if allocated := self._power.count_allocated_gpus(node):
            utilization = min(gpu_load * node.gpu / allocated, 1.0)
            for job in self._state.jobs_by_node[node.node].values():
                if job.spec.gpu or job.spec.gpu_memory:
                    total, count = self._node_samples.get(job.id, (0.0, 0))
                    self._node_samples[job.id] = total + utilization, count + 1

    def record_start(self, job: Job) -> None:
        """Discard the meter of the previous attempt, and fix the predicted upper bound for this one."""
        if job.meter:
            self._state.update_job(job, meter=None, gpu_power_limit=None)
        if job.spec.name and self._state.draws:
            watts = self._power.predict_max_draw(job.spec, self._power.list_job_nodes(job))
            if watts is not None:
                open_meter(self._state, job).predicted_max_watts = watts / job.spec.replicas

    def record_stop(self, job: Job) -> None:
        """Store the attempt's utilization, and add its measured draw to the history of its name."""
        if (samples := self._node_samples.pop(job.id, None)) and not (job.meter and job.meter.gpu_utilization):
            open_meter(self._state, job).gpu_utilization = {ALL_REPLICAS: samples[0] / samples[1]}
        if (meter := job.meter) is None or not meter.readings or job.uses_retry:
            return
        nodes, intervals = self._power.list_job_nodes(job), [part for part in meter.intervals if part.measured_seconds]
        seconds = sum(interval.measured_seconds for interval in intervals)
        nominal_watts = sum(compute_nominal_watts(job.spec, node) for node in nodes) / len(nodes)
        if seconds < MIN_MEASURED_SECONDS * len(nodes) or not nominal_watts:
            return
        excluded_watts = self._estimate_excluded_watts(job, meter, nodes)
        energy = sum(
            _estimate_unlimited_watts(job, part, (part.watts or 0.0) + excluded_watts) * part.measured_seconds
            for part in intervals
        )
        unlimited = [part for part in intervals if part.throttle_watts is None and not _is_binding(job, part)]
        peak_watts = _find_peak_watts(job, unlimited)
        peak_ratio = None if peak_watts is None else (peak_watts + excluded_watts) / nominal_watts
        is_finished = all(reading.is_final for reading in meter.readings.values()) and job.stop_cause is None
        self._power.history.record_run(job.spec, nodes[0], energy / seconds / nominal_watts, peak_ratio, is_finished)

    def get_gpu_utilization(self, job: Job) -> float | None:
        """Return the mean utilization of the GPUs of the latest attempt, from its executor or else its nodes."""
        if job.meter and (values := job.meter.gpu_utilization):
            return sum(values.values()) / len(values)
        total, count = self._node_samples.get(job.id, (0.0, 0))
        return total / count if count else None

    def describe_attempt(self, job: Job, now: float) -> list[str]:
        """Return a warning if the latest attempt of `job` left its GPUs idle."""
        utilization = self.get_gpu_utilization(job) if job.spec.gpu or job.spec.gpu_memory else None
        seconds = (now if job.attempt_end_time is None else job.attempt_end_time) - job.attempt_start_time
        if utilization is None or seconds < MIN_IDLE_SECONDS:
            return []
        duration = format_duration(seconds)
        if utilization < IDLE_GPU_UTILIZATION:
            subject = "GPUs were" if job.spec.gpu * job.spec.replicas > 1 else "GPU was"
            return [f"Its {subject} allocated and idle: {utilization:.0%} utilization over {duration}."]
        values = job.meter.gpu_utilization if job.meter else {}
        if idle_count := sum(value < IDLE_GPU_UTILIZATION for value in values.values()):
            return [f"The GPUs of {idle_count} of its replicas were allocated and idle over {duration}."]
        if job.spec.gpu > 1 and utilization * job.spec.gpu < 1 + IDLE_GPU_UTILIZATION:
            usage = f"{utilization:.0%} utilization over {duration} is the work of at most one"
            return [f"Of its {job.spec.gpu:g} GPUs some were allocated and idle: {usage}."]
        return []

    def estimate_unmetered_draw(self, job: Job, nodes: list[NodeUp]) -> tuple[float, str]:
        """Return the watts of the latest attempt of `job` where it has no reading, and the source of that value."""
        spec, cores = job.spec, job.expected_cores if job.cpu_used is None else job.cpu_used
        utilization = self.get_gpu_utilization(job) if job.meter or self._node_samples else None
        if utilization is None and self._state.draws and (job.cpu_used is None or spec.gpu or spec.gpu_memory):
            return self._power.estimate_draw(spec, cores, nodes)
        return self._power.model_draw(spec, cores, nodes, utilization)

    def list_segments(self, job: Job, start: float, end: float) -> tuple[PowerSegment, ...]:
        """Return the draw of the latest attempt of `job`, which ran from `start` to `end`, as contiguous segments."""
        spec, meter, nodes = job.spec, job.meter, self._power.list_job_nodes(job)
        watts, source = self.estimate_unmetered_draw(job, nodes)
        if meter is None:
            return (PowerSegment(start, end, watts, watts * (source == "measured"), watts * (source == "stated")),)
        end, watts = max(end, start + MIN_READING_SECONDS), watts / spec.replicas
        excluded_watts = self._estimate_excluded_watts(job, meter, nodes)
        unmeasured_seconds = _sum_unmeasured_seconds(job, meter, start, end)
        overlaps = list(meter.iterate_intervals(start, end))
        # Readings in intervals outside of the attempt's reported times belong to the nearest segment.
        outside_kwh = sum(part.kwh for part in meter.intervals) - sum(part.kwh for part, _, _ in overlaps)
        segments, limits_apply = [], self.limits_apply_without_readings or bool(meter.readings)
        for interval, first, last in overlaps:
            is_slowed = limits_apply and _is_binding(job, interval)
            speed, draw_ratio = (interval.speed, interval.draw_ratio) if is_slowed else (1.0, 1.0)
            if interval.watts is None:
                replica_watts = min(watts * draw_ratio, interval.throttle_watts or watts)
            else:
                replica_watts = interval.watts + excluded_watts
                watts, source = _estimate_unlimited_watts(job, interval, replica_watts), "modelled"
            measured = (interval.kwh + outside_kwh) * WATT_SECONDS_PER_KWH / (last - first)
            estimated = replica_watts * unmeasured_seconds[interval.start] / (last - first)
            total = measured + estimated + excluded_watts * interval.measured_seconds / (last - first)
            measured, stated = measured + estimated * (source == "measured"), estimated * (source == "stated")
            segments.append(PowerSegment(first, last, total, measured, stated, total * (speed / draw_ratio - 1), speed))
            outside_kwh = 0.0
        return tuple(segments)

    def compute_max_draw(self, job: Job, nodes: list[NodeUp]) -> float:
        """Return the watts that hard limits count for `job` on `nodes`, with no GPU power limit."""
        meter = None if job.state == "waiting" else job.meter
        watts = self._power.predict_max_draw(job.spec, nodes) if job.state == "waiting" and nodes else None
        if meter and meter.predicted_max_watts is not None:
            watts = meter.predicted_max_watts * len(nodes)
        if watts is None:
            watts = self._power.model_draw(job.spec, job.expected_cores, nodes)[0]
        if meter and (peak_watts := _find_peak_watts(job, meter.intervals)) is not None:
            return max(watts, (peak_watts + self._estimate_excluded_watts(job, meter, nodes)) * len(nodes))
        return watts

    def compute_limited_draw(self, job: Job, nodes: list[NodeUp], max_watts: float, gpu_power_limit: float) -> float:
        """Return the watts that hard limits count for the live `job` under `gpu_power_limit`.

        `max_watts` is its result from `compute_max_draw`. The limit bounds only the GPUs, so the host's draw is the
        highest of the modelled one and those that `max_watts` and the readings under a limit imply.
        """
        gpu_count = job.spec.gpu * len(nodes)
        board_watts = sum(job.spec.gpu * (node.gpu_power_limit_range or (0, 0))[1] for node in nodes)
        modelled_watts = sum(job.expected_cores * self._power.get_curve(node).watts_per_core for node in nodes)
        host_watts = max(modelled_watts, max_watts - board_watts)
        for interval in job.meter.intervals if job.meter else ():
            if interval.gpu_power_limit is not None and (watts := _find_peak_watts(job, [interval])) is not None:
                host_watts = max(host_watts, watts * len(nodes) - interval.gpu_power_limit * gpu_count)
        return min(max_watts, host_watts + gpu_power_limit * gpu_count)

    def compute_committed_draw(self, job: Job, nodes: list[NodeUp]) -> float:
        """Return the watts that hard limits count for `job`. The planner may lift its own limit, so that is ignored."""
        watts = self.compute_max_draw(job, nodes)
        if job.meter and job.state != "waiting" and (limit := job.meter.enforced_limit):
            return self.compute_limited_draw(job, nodes, watts, limit.watts)
        return watts

    def _estimate_excluded_watts(self, job: Job, meter: AttemptMeter, nodes: list[NodeUp]) -> float:
        """Return the modelled draw of the part of one replica that its readings omit."""
        if meter.excluded_part == "cpu":
            cores = job.expected_cores if job.cpu_used is None else job.cpu_used
            return cores * sum(self._power.get_curve(node).watts_per_core for node in nodes) / len(nodes)
        if meter.excluded_part == "gpu":
            utilization = self.get_gpu_utilization(job)
            curves = ((get_gpu_share(job.spec, node), self._power.get_curve(node)) for node in nodes)
            return sum(share * curve.compute_gpu_watts(utilization) for share, curve in curves) / len(nodes)
        return 0.0


def _is_binding(job: Job, interval: PowerInterval) -> bool:
    """Return whether `interval` has a GPU power limit, and no reading shows that `job` drew well below it."""
    limit, watts = interval.gpu_power_limit, interval.watts
    return limit is not None and (watts is None or watts >= MIN_BINDING_SHARE * limit * job.spec.gpu)


def _estimate_unlimited_watts(job: Job, interval: PowerInterval, watts: float) -> float:
    return watts / interval.draw_ratio if _is_binding(job, interval) else watts


def _find_peak_watts(job: Job, intervals: list[PowerInterval]) -> float | None:
    min_seconds = MIN_MEASURED_SECONDS * job.spec.replicas
    return max((part.watts or 0.0 for part in intervals if part.measured_seconds >= min_seconds), default=None)


def _sum_unmeasured_seconds(job: Job, meter: AttemptMeter, start: float, end: float) -> dict[float, float]:
    """Return the replica-seconds after the replicas' latest readings, by the start of each interval."""
    seconds: defaultdict[float, float] = defaultdict(float)
    for reading, count in count_readings(job, meter).items():
        for interval, first, last in () if reading.is_final else meter.iterate_intervals(max(reading.time, start), end):
            seconds[interval.start] += (last - first) * count
    return seconds
