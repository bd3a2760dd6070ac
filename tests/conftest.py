import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests run in two processes, in which the threads of torch would busy-wait for each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.kafka", "tests.skips"]


@pytest.fixture(scope="session", autouse=True)
def signing_key_path(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """Set a temporary path for the key that clients and agents create on first use, instead of the home directory."""
    path = tmp_path_factory.mktemp("keys") / "signing_key"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWTIDE_SIGNING_KEY", str(path))
        yield path


@pytest.fixture(scope="session")
def shared() -> Path:
    """Return the directory of public traces and scenario scripts, which is not part of this repository."""
    directory = Path(os.environ.get("LOWTIDE_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip("needs the public traces: put them in ../shared or set LOWTIDE_TEST_DATA")
    return directory
