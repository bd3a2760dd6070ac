import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

import lowtide
from streams.client.blocking import Client


def list_loaded_modules(statement: str) -> set[str]:
    command = [sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"]
    project_directory = Path(lowtide.__file__).parents[1]
    return set(subprocess.check_output(command, cwd=project_directory, text=True).split())


def test_importing_the_package_loads_no_other_project_package():
    assert not {"forecasting", "policies", "streams"} & list_loaded_modules("import lowtide")


def test_importing_the_client_loads_no_numerical_or_server_library():
    modules = list_loaded_modules("from lowtide import Client, Explanation, LowtideError, Place, sign_job")
    assert not {"torch", "numpy", "numba", "pandas", "faust", "aiohttp"} & modules


def test_every_exported_name_resolves():
    assert sorted(lowtide.__all__) == sorted(name for names in lowtide._NAMES_BY_MODULE.values() for name in names)
    assert all(getattr(lowtide, name) for name in dir(lowtide))
    assert lowtide.Client is Client


def test_an_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="Scheduler"):
        _ = lowtide.Scheduler


def test_the_package_has_the_py_typed_marker():
    assert files("lowtide").joinpath("py.typed").is_file()
