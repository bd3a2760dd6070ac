"""The Python client."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streams.client.blocking import Client
    from streams.client.queries import DuplicateJobIdError
    from streams.client.signing import sign_job

__all__ = ["Client", "DuplicateJobIdError", "sign_job"]
_MODULES = {"Client": "blocking", "DuplicateJobIdError": "queries", "sign_job": "signing"}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `lowtide submit` loads only the submodules that it needs."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
