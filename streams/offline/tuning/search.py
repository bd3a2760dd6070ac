"""The parameter search: Optuna suggests settings, and the simulator scores them on the training split."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Literal, NamedTuple

import optuna
from optuna.samplers import BaseSampler, NSGAIISampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from policies.errors import LowtideError
from policies.settings.policy import PolicySettings
from streams.offline.tuning.run_metrics import GoalWeights, RunMetrics, compute_constraint_violations, compute_gain
from streams.offline.tuning.runner import SimulationRunner
from streams.offline.tuning.space import SearchRange, SettingChanges, apply_changes, format_setting, get_setting
from streams.offline.tuning.store import StudyStore
from streams.offline.tuning.time_splits import TimeSplit

POPULATION_SIZE = 12  # small, because trials are expensive and therefore few
INITIAL_FIXED_SHARE = 0.6  # share of keys fixed at their current value in the initial trials

SearchMethod = Literal["nsga2", "bayes"]


class TrialResult(NamedTuple):
    trial: int
    changes: SettingChanges
    metrics: RunMetrics
    gain: float
    is_feasible: bool


@dataclass(frozen=True, slots=True)
class ParameterSearch:
    time_split: TimeSplit
    settings: PolicySettings
    current: RunMetrics
    goals: GoalWeights
    ranges: dict[str, SearchRange]
    method: SearchMethod
    seed: int

    def run_trials(
        self, store: StudyStore, runner: SimulationRunner, trial_count: int, progress: Callable[[int], None]
    ) -> list[TrialResult]:
        """Run trials until `trial_count` are complete, including resumed ones, and return their results."""
        directions = (
            [StudyDirection.MINIMIZE] * len(self.goals) if self.method == "nsga2" else [StudyDirection.MAXIMIZE]
        )
        study = store.open_study(directions, self._build_sampler(0))
        study.sampler = self._build_sampler(len(study.trials))  # a new seed, so that a resumed study draws new points
        if not study.trials:
            for fixed_parameters in self._generate_initial_trials():
                study.enqueue_trial(fixed_parameters)
        completed_count = len(_get_completed_trials(study))
        pending: dict[Future[RunMetrics], optuna.Trial] = {}
        progress(completed_count)
        while completed_count < trial_count:
            while len(pending) < min(runner.workers, trial_count - completed_count):
                trial = study.ask()
                pending[runner.submit_run(self.time_split, self._suggest_settings(trial))] = trial
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                self._report_trial(study, pending.pop(future), future.result())
                progress(completed_count := completed_count + 1)
        return [self._build_trial_result(trial) for trial in _get_completed_trials(study)]

    def _build_sampler(self, previous_trial_count: int) -> BaseSampler:
        seed = (self.seed + 1_000_003 * previous_trial_count) % 2**32
        if self.method == "bayes":
            return TPESampler(seed=seed)
        return NSGAIISampler(population_size=POPULATION_SIZE, seed=seed)

    def _generate_initial_trials(self) -> Iterator[dict[str, float]]:
        """Yield the current settings, then random subsets of them for Optuna to complete.

        Fully random parameter values score poorly.
        """
        current = {
            key: min(max(get_setting(self.settings, key), low), high) for key, (low, high) in self.ranges.items()
        }
        yield current
        rng = random.Random(self.seed)
        for _ in range(POPULATION_SIZE - 1):
            yield dict(rng.sample(sorted(current.items()), int(INITIAL_FIXED_SHARE * len(current))))

    def _suggest_settings(self, trial: optuna.Trial) -> PolicySettings:
        suggested = {
            key: trial.suggest_float(key, *search_range, log=search_range.is_logarithmic)
            for key, search_range in self.ranges.items()
        }
        changes = {key: format_setting(key, value) for key, value in suggested.items()}
        trial.set_user_attr("changes", changes)
        try:
            return apply_changes(self.settings, changes)
        except ValueError as error:
            raise LowtideError(f"A --vary range holds settings that cannot be used: {error}") from None

    def _report_trial(self, study: optuna.Study, trial: optuna.Trial, metrics: RunMetrics) -> None:
        trial.set_user_attr("measures", metrics)
        for name, amount in compute_constraint_violations(metrics, self.current).items():
            trial.set_constraint(name, amount)
        objective_values = [getattr(metrics, goal) for goal in self.goals]
        study.tell(
            trial, objective_values if self.method == "nsga2" else compute_gain(metrics, self.current, self.goals)
        )

    def _build_trial_result(self, trial: FrozenTrial) -> TrialResult:
        metrics = RunMetrics(*trial.user_attrs["measures"])
        is_feasible = max(compute_constraint_violations(metrics, self.current).values()) <= 0
        gain = compute_gain(metrics, self.current, self.goals)
        return TrialResult(trial.number, trial.user_attrs["changes"], metrics, gain, is_feasible)


def _get_completed_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def compute_pareto_front(trials: list[TrialResult], goals: GoalWeights) -> list[TrialResult]:
    """Return the feasible, non-dominated `trials` for `goals`, by descending gain."""
    front: dict[tuple[float, ...], TrialResult] = {}
    # A trial can be dominated only by one with a higher gain, which precedes it in this order.
    for trial in sorted((trial for trial in trials if trial.is_feasible), key=lambda trial: -trial.gain):
        values = tuple(getattr(trial.metrics, goal) for goal in goals)
        if not any(
            all(other_value <= value for other_value, value in zip(other, values, strict=True)) for other in front
        ):
            front[values] = trial
    return list(front.values())
