"""Storage of Optuna studies. A study's name is a digest of its inputs, so only an identical search resumes it."""

import fcntl
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import StorageInternalError
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from sqlalchemy.exc import DatabaseError

from policies.errors import LowtideError
from policies.settings.policy import compute_digest

FORMAT_VERSION = 1
DATABASE = "searches.db"


class StudyStore:
    """Locates the study for `inputs`, whose keys are plural nouns that appear in the message about changed inputs."""

    def __init__(self, storage: optuna.storages.RDBStorage, inputs: Mapping[str, Any]) -> None:
        self._storage = storage
        versions = {"versions of Lowtide": (FORMAT_VERSION, version("lowtide"))}
        self._digests = {name: compute_digest(value) for name, value in (versions | dict(inputs)).items()}
        self.name = compute_digest(self._digests)
        studies = storage.get_all_studies()
        self.is_resuming = any(study.study_name == self.name for study in studies)
        previous_digests = studies[-1].user_attrs.get("inputs", {}) if studies and not self.is_resuming else {}
        self.changed_input = next(
            (name for name, value in self._digests.items() if previous_digests.get(name, value) != value), None
        )

    def open_study(self, directions: Sequence[StudyDirection], sampler: BaseSampler) -> optuna.Study:
        study = optuna.create_study(
            storage=self._storage, study_name=self.name, directions=directions, sampler=sampler, load_if_exists=True
        )
        study.set_user_attr("inputs", self._digests)
        for trial in study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.RUNNING]):
            study.tell(trial.number, state=optuna.trial.TrialState.FAIL)  # it was interrupted
        return study


@contextmanager
def open_study_store(directory: Path, inputs: Mapping[str, Any]) -> Iterator[StudyStore]:
    directory.mkdir(parents=True, exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with (directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LowtideError(f"Another search is using {directory}. Wait for it, or give another --folder.") from None
        try:
            # The path is not in the URL, where `?` and `%` are special characters.
            engine = {"creator": lambda: sqlite3.connect(directory / DATABASE)}
            storage = optuna.storages.RDBStorage(f"sqlite:///{DATABASE}", engine)
        except (DatabaseError, StorageInternalError, RuntimeError):
            raise LowtideError(f"Cannot read {directory / DATABASE}. Remove it, or give another --folder.") from None
        try:
            yield StudyStore(storage, inputs)
        finally:
            storage.remove_session()
            storage.engine.dispose()
