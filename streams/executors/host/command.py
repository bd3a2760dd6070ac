"""Builds the process spec for a `place` decision and its payload."""

import math
import os
import pwd
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from msgspec import UNSET, Meta, Struct

from policies.contract.convert import convert_value
from policies.contract.decisions import Place
from policies.errors import LowtideError
from streams.client.submitter import INTERPRETER_VARIABLES, PREFIX_VARIABLES
from streams.executors.host.attempts import DEFAULT_LOG_BYTES, ProcessSpec

# The agent's own environment may contain Kafka's password, so a job inherits only these.
BASE_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ", "TMPDIR")
INHERITED_VARIABLES = (*BASE_VARIABLES, "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME")

NulFreeString = Annotated[str, Meta(pattern=r"^[^\x00]*$")]


class Submitter(Struct, forbid_unknown_fields=True):
    cwd: Annotated[str, Meta(pattern=r"^(/[^\x00]*)?$")] = ""
    env: dict[str, NulFreeString] = {}

    def __post_init__(self) -> None:
        if not self.env.keys() <= set(INTERPRETER_VARIABLES):
            raise ValueError(f"`submitter.env` may have only {', '.join(INTERPRETER_VARIABLES)}")


class CommandPayload(Struct, forbid_unknown_fields=True):
    command: Annotated[list[NulFreeString], Meta(min_length=1)] | NulFreeString
    env: dict[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], NulFreeString] = {}
    cwd: NulFreeString = ""
    shell: bool = False
    submitter: Submitter | None = None

    def __post_init__(self) -> None:
        if self.shell != isinstance(self.command, str):
            raise ValueError('`command` must be a list of arguments, or one string with `"shell": true`')


class MissingGpuError(ValueError):
    """The `place` names a GPU that the host does not have."""


class ProcessSpecBuilder:
    def __init__(
        self, workdir: Path, devices: Sequence[int | str], user: str | None = None, log_bytes: int = DEFAULT_LOG_BYTES
    ) -> None:
        """`devices[i]` is the driver index or UUID of the scheduler's GPU `i`. The caller may update it in place."""
        self._workdir, self._devices, self._user, self._log_bytes = workdir.absolute(), devices, user, log_bytes
        self._inherited_variables = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        _get_user_variables(user)  # an invalid --run-as fails at startup

    def get_devices(self, gpus: Sequence[int]) -> list[int | str]:
        """Return the driver indexes or UUIDs of the scheduler's `gpus`. Raises MissingGpuError."""
        if not all(0 <= gpu < len(self._devices) for gpu in gpus):
            raise MissingGpuError(f"an assigned GPU index is out of range: this host has {len(self._devices)} GPUs")
        return [self._devices[gpu] for gpu in gpus]

    def build_spec(self, place: Place, replica: int, user: str | None = None) -> ProcessSpec:
        """Return the process spec for `replica` of `place`, to run as `user` or else the default user.

        Raises ValueError or LowtideError, whose message contains no payload values.
        """
        user = user or self._user
        if not isinstance(place.payload, dict):
            raise ValueError('the job has no command: its `payload` must be like {"command": ["python", "train.py"]}')
        try:
            payload = convert_value(place.payload, CommandPayload)
        except ValueError as error:
            raise ValueError(f"invalid `payload`: {error}") from None
        assigned_variables = {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # so that CUDA numbers devices as the driver does
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, self.get_devices(place.slots[replica].gpus))),
            "LOWTIDE_JOB": place.job,
            "LOWTIDE_ATTEMPT": str(place.attempt),
            "LOWTIDE_REPLICA": str(replica),
            "LOWTIDE_REPLICAS": str(len(place.slots)),
            "LOWTIDE_FIRST_NODE": place.slots[0].node,
        }
        if place.array_index is not UNSET:
            assigned_variables["LOWTIDE_ARRAY_INDEX"] = str(place.array_index)
        if conflicts := sorted(assigned_variables.keys() & payload.env.keys()):
            raise ValueError(f"`payload.env` may not set {conflicts[0]}, which the agent assigns")
        default_variables = self._inherited_variables | _get_user_variables(user)
        default_variables |= {"OMP_NUM_THREADS": str(max(1, math.floor(place.cpu))), "PYTHONUNBUFFERED": "1"}
        if len(place.slots) > 1:  # each replica sees only its own GPUs, so its local rank is 0
            default_variables |= {"RANK": str(replica), "WORLD_SIZE": str(len(place.slots)), "LOCAL_RANK": "0"}
        spec = ProcessSpec(
            argv=["/bin/sh", "-c", payload.command] if isinstance(payload.command, str) else payload.command,
            env=default_variables | payload.env | assigned_variables,
            cwd=str(self._workdir / payload.cwd),
            user=user,
            log_bytes=self._log_bytes,
            time_limit=None if place.time_limit is UNSET else place.time_limit,
            grace=None if place.grace is UNSET else place.grace,
        )
        if submitter := payload.submitter:
            spec.submitter_cwd = "" if payload.cwd else submitter.cwd
            # With no virtual environment, the submitter's directory shows whether the node shares its file system.
            prefixes = tuple(submitter.env[name] for name in PREFIX_VARIABLES if name in submitter.env)
            spec.submitter_paths = prefixes[:1] or tuple(filter(None, [submitter.cwd]))
            if spec.submitter_paths:
                spec.submitter_env = _apply_submitter(default_variables, submitter) | payload.env | assigned_variables
        return spec


def _apply_submitter(variables: dict[str, str], submitter: Submitter) -> dict[str, str]:
    """Return `variables` with those of `submitter` in place of the agent's environment. The agent's PATH is last."""
    search_path = os.pathsep.join(filter(None, (submitter.env.get("PATH"), variables.get("PATH", os.defpath))))
    other_variables = {name: value for name, value in variables.items() if name not in PREFIX_VARIABLES}
    return other_variables | submitter.env | {"PATH": search_path}


def _get_user_variables(user: str | None) -> dict[str, str]:
    if user is None:
        return {name: os.environ[name] for name in ("HOME", "USER", "LOGNAME") if name in os.environ}
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise LowtideError(f"This host has no user `{user}`: create it, or fix --run-as or the key's `user`.") from None
    if os.geteuid() != 0:
        raise LowtideError("Only root can run jobs as another user: omit --run-as, or start the agent as root.")
    return {"HOME": account.pw_dir, "USER": user, "LOGNAME": user}
