"""The signing keys that an agent trusts, the Unix user for each key, and the keys that can read a job's logs."""

import os
import pwd
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from policies.contract.decisions import Place
from policies.errors import LowtideError
from streams.client.signing import (
    CommandRefusedError,
    decode_public_key,
    encode_public_key,
    read_public_key,
    verify_signature,
)
from streams.runtime.error_logs import log_failure

KEY_LINE_PATTERN = re.compile(r'(?:user="([^"]+)"\s+)?ssh-ed25519\s+(\S+)(?:\s.*)?')
UserResolver = Callable[[str | None], str | None]


class Authorization(NamedTuple):
    refusal: str | None = None  # if set, an attempt that is new to this host fails with this reason
    user: str | None = None  # None: the default user
    log_keys: tuple[str, ...] = ()  # the public keys that can read the logs


class TrustedKeys:
    """Reads the agent's own key and the authorized-keys file for each command, so edits need no restart."""

    def __init__(self, own_key_path: Path, authorized_keys_path: Path, default_user: str | None) -> None:
        """`default_user` is the value of `--run-as`. Raises LowtideError if the authorized-keys file is invalid."""
        self._own_key_path, self._path, self._default_user = own_key_path, authorized_keys_path, default_user
        self._read_authorized_keys()

    def get_user(self, public_key: str) -> str | None:
        """Return the Unix user for `public_key`, or None for the agent's user. Raises LowtideError if untrusted."""
        if public_key in (users := self._read_authorized_keys()):
            return users[public_key]
        if public_key == read_public_key(self._own_key_path):
            return self._default_user
        option = 'user="NAME" ' if os.geteuid() == 0 else ""
        raise CommandRefusedError(
            f"this agent does not trust the key that signed the command: to trust it, add the line "
            f"`{option}ssh-ed25519 {public_key}` to {self._path} on this host, and submit the job under a new id"
        )

    def list_keys_of_same_user(self, public_key: str) -> list[str]:
        """Return the keys whose lines have the same explicit `user` as that of `public_key`."""
        named_users = _read_key_file(self._path, _keep_user)
        user = named_users.get(public_key)
        return [key for key, key_user in named_users.items() if key_user == user] if user else []

    def _read_authorized_keys(self) -> dict[str, str | None]:
        return _read_key_file(self._path, self._resolve_user)

    def _resolve_user(self, named_user: str | None) -> str | None:
        user = named_user or self._default_user
        if os.geteuid() == 0:
            if user is None:
                raise ValueError('the agent is root, so the line needs `user="NAME"` or the agent needs --run-as')
            return user
        if user is not None and user != pwd.getpwuid(os.geteuid()).pw_name:
            raise ValueError(f'only root can run jobs as {user}: remove `user="{user}"`, or start the agent as root')
        return None


class CommandAuthorizer:
    """Decides whether a command runs, as which user, and who can read its logs."""

    def __init__(self, trusted_keys: TrustedKeys | None, own_key_path: Path, operator_keys_path: Path) -> None:
        """If `trusted_keys` is None, commands need no signature. Raises LowtideError if a key file is invalid."""
        self.requires_signatures = trusted_keys is not None
        self._trusted_keys, self._own_key_path, self._operator_keys_path = (
            trusted_keys,
            own_key_path,
            operator_keys_path,
        )
        _read_key_file(operator_keys_path, _keep_user)

    def authorize_command(self, place: Place, replay_refusal: str | None) -> Authorization:
        user, log_keys = None, self._list_operator_keys()
        if self._trusted_keys is None:
            with suppress(CommandRefusedError):
                log_keys.append(verify_signature(place).public_key)
        else:
            try:
                user = self._trusted_keys.get_user(public_key := verify_signature(place).public_key)
                log_keys += [public_key, *self._trusted_keys.list_keys_of_same_user(public_key)]
            except LowtideError as error:
                return Authorization(str(error).removesuffix("."))
        return Authorization(replay_refusal, user, tuple(dict.fromkeys(log_keys)))

    def _list_operator_keys(self) -> list[str]:
        """Return the key of the agent's own user and those in the operator-keys file. Neither needs to exist."""
        try:
            own_keys = filter(None, [read_public_key(self._own_key_path)])
            return [*own_keys, *_read_key_file(self._operator_keys_path, _keep_user)]
        except LowtideError as error:
            log_failure("Operators cannot read the logs of new jobs.", error)
            return []


def _keep_user(named_user: str | None) -> str | None:
    return named_user


def _read_key_file(path: Path, resolve_user: UserResolver) -> dict[str, str | None]:
    """Return the result of `resolve_user` for each public key in `path`. Raises LowtideError."""
    try:
        with path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise LowtideError(f"Cannot read {path}: {error.strerror}.") from None
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise LowtideError(f"{path} must belong to root or the agent's user, and have `chmod go-w` applied.")
    return _parse_key_file(path, data, resolve_user)


@lru_cache(4)
def _parse_key_file(path: Path, data: bytes, resolve_user: UserResolver) -> dict[str, str | None]:
    users: dict[str, str | None] = {}
    for line_number, line in enumerate(map(str.strip, data.decode("utf-8-sig", "replace").splitlines()), 1):
        if line and not line.startswith("#"):
            try:
                public_key, named_user = _parse_line(line)
                if users.setdefault(public_key, user := resolve_user(named_user)) != user:
                    raise ValueError("an earlier line maps this key to another user")
            except ValueError as error:
                raise LowtideError(f"{path}, line {line_number}: {error}.") from None
    return users


def _parse_line(line: str) -> tuple[str, str | None]:
    if not (match := KEY_LINE_PATTERN.fullmatch(line)):
        raise ValueError('expected `[user="NAME"] ssh-ed25519 KEY [COMMENT]`, with no other option or key type')
    try:
        return encode_public_key(decode_public_key(match[2])), match[1]
    except ValueError:
        raise ValueError("KEY is not an OpenSSH Ed25519 public key") from None
