"""The tuning pipeline: split the history, search on the training split, select a trial and validate it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from policies.errors import LowtideError
from policies.settings.policy import PolicySettings, get_policy_values
from streams.formats.event_files import read_events
from streams.offline.tuning.run_metrics import GoalWeights
from streams.offline.tuning.runner import SimulationRunner, open_runner
from streams.offline.tuning.search import ParameterSearch, SearchMethod, TrialResult, compute_pareto_front
from streams.offline.tuning.space import SearchRange, apply_changes, select_default_ranges, select_goals
from streams.offline.tuning.store import open_study_store
from streams.offline.tuning.time_splits import TrainValidationSplit, slice_events, split_history
from streams.offline.tuning.validation import TuningValidation, validate_settings

TUNABLE_POLICIES = ("lowtide", "learned")


class TuningProgressCallback(Protocol):
    def __call__(self, stage: str, completed: int, total: int) -> None: ...


@dataclass(frozen=True, slots=True)
class TuningRequest:
    events: Path
    settings: PolicySettings
    study_directory: Path
    trials: int
    workers: int
    method: SearchMethod = "nsga2"
    goals: GoalWeights = field(default_factory=dict)  # empty selects the defaults
    ranges: Mapping[str, SearchRange] = field(default_factory=dict)  # empty selects the defaults
    since: float | None = None
    validate_from: float | None = None
    until: float | None = None
    pick: int | None = None
    seed: int = 0


@dataclass(frozen=True, slots=True)
class TuningResult:
    name: str  # the study's name
    split: TrainValidationSplit
    search: ParameterSearch
    trials: list[TrialResult]
    front: list[TrialResult]
    chosen: TrialResult | None  # None if no trial beat the current settings on the training split
    verdict: TuningValidation | None


def tune_settings(request: TuningRequest, progress: TuningProgressCallback, log: Callable[[str], None]) -> TuningResult:
    if request.settings.policy not in TUNABLE_POLICIES:
        raise LowtideError(f"The baseline `{request.settings.policy}` has nothing to tune. Set `policy` to `lowtide`.")
    settings, file = apply_changes(request.settings, {}), read_events(request.events)
    if file.problems:
        log(f"Unusable records are left out: {len(file.problems):,}. The first is on {file.problems[0]}")
    split = split_history(file, request.since, request.validate_from, request.until)
    with open_runner(file, request.workers) as runner:
        progress("Running the current settings", 0, 1)
        search = _build_search(request, settings, split, runner)
        with open_study_store(request.study_directory, _collect_study_inputs(request, search)) as store:
            if store.changed_input:
                log(f"The {store.changed_input} have changed since the last search, so this one starts anew.")
            elif store.is_resuming:
                log(f"Resuming the search in {request.study_directory}.")
            trials = search.run_trials(
                store, runner, request.trials, lambda done: progress("Searching", done, request.trials)
            )
        front = compute_pareto_front(trials, search.goals)
        validation = None
        if chosen := _select_trial(trials, front, request.pick):
            tuned = apply_changes(settings, chosen.changes)
            progress("Validating", 0, 1)
            validation = validate_settings(
                runner, split, settings, tuned, search.goals, partial(progress, "Validating")
            )
        return TuningResult(store.name, split, search, trials, front, chosen, validation)


def _collect_study_inputs(request: TuningRequest, search: ParameterSearch) -> dict[str, object]:
    """Return the inputs that identify a study, in the order of reporting.

    The last one detects code or model changes.
    """
    with request.events.open("rb") as events:
        return {
            "events": hashlib.file_digest(events, "sha256").hexdigest(),
            "settings": get_policy_values(search.settings),
            "dates": search.time_split,
            "goals": list(search.goals.items()),
            "search options": (search.method, list(search.ranges.items()), search.seed),
            "simulator's results": search.current,
        }


def _build_search(
    request: TuningRequest, settings: PolicySettings, split: TrainValidationSplit, runner: SimulationRunner
) -> ParameterSearch:
    current = runner.submit_run(split.training, settings).result()
    if not current.finished:
        raise LowtideError("No searched job finishes. The history needs its nodes, and a runtime for each job.")
    goals = select_goals(current, settings, request.goals)
    ranges = dict(request.ranges) or select_default_ranges(
        slice_events(runner.file, split.training), settings, current, goals
    )
    return ParameterSearch(split.training, settings, current, goals, ranges, request.method, request.seed)


def _select_trial(trials: list[TrialResult], front: list[TrialResult], trial_number: int | None) -> TrialResult | None:
    if trial_number is None:
        return front[0] if front and front[0].gain > 0 else None
    for trial in trials:
        if trial.trial == trial_number:
            return trial
    raise LowtideError(f"The search has no finished trial {trial_number}. Pick one from its table or plot.")
