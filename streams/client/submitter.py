"""The `submitter` key of a command payload: the directory and the Python environment in which it was submitted."""

import os
from typing import Any

PREFIX_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")  # each names the root directory of an environment
INTERPRETER_VARIABLES = (*PREFIX_VARIABLES, "PATH", "PYTHONPATH", "PYTHONHOME", "PYENV_VERSION", "CONDA_DEFAULT_ENV")


def describe_submitter() -> dict[str, Any]:
    """Return `payload["submitter"]` for this process. It has no variable other than INTERPRETER_VARIABLES."""
    variables = {name: value for name in INTERPRETER_VARIABLES if _is_utf8(value := os.environ.get(name, ""))}
    try:
        directory = os.getcwd()
    except FileNotFoundError:  # the working directory was deleted
        directory = ""
    return {"cwd": directory if _is_utf8(directory) else "", "env": variables}


def _is_utf8(text: str) -> bool:
    """Return whether `text` is non-empty and has no undecodable bytes, which JSON cannot represent."""
    return bool(text) and text.encode(errors="replace").decode() == text
