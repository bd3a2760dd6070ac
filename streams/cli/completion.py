"""Shell completion of names fetched from a worker."""

import os
import re
from collections.abc import Callable

import click

from policies.errors import LowtideError

TIMEOUT_SECONDS = 1.0
# The shell inserts completions unquoted, so names with metacharacters are excluded.
SHELL_SAFE_NAME = re.compile(r"\w[\w./+@-]*", re.ASCII)

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def build_completer(kind: str, **query: str) -> Completer:
    """Return a completion callback for `kind`: job, node, queue, schedule or pool.

    It returns [] if no worker is reachable.
    """

    def complete_name(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
        from streams.http.client import DEFAULT_URL, request_json

        url = context.params.get("url") or os.environ.get("LOWTIDE_URL") or DEFAULT_URL
        parameters = query | {"pool": context.params.get("pool") or "default", "q": prefix, "limit": "200"}
        try:
            names = [
                item[kind]
                for item in request_json(url, f"/{kind}s", parameters, timeout_seconds=TIMEOUT_SECONDS)[f"{kind}s"]
            ]
        except LowtideError:
            return []
        return [name for name in names if name.startswith(prefix) and SHELL_SAFE_NAME.fullmatch(name)]

    return complete_name
