"""Checks for optional dependencies."""

from importlib.util import find_spec

from policies.errors import LowtideError


def require_extra(extra: str, *modules: str) -> None:
    if any(find_spec(module) is None for module in modules):
        raise LowtideError(
            f"This command needs the {extra} extra. In Lowtide's source directory: pip install '.[{extra}]'"
        )
