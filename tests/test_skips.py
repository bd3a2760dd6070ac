import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live import ROOT


@pytest.mark.parametrize(
    ("source", "ci", "is_failure"),
    [
        ("def test_a(): pytest.skip('needs a server')", "", False),
        ("def test_a(): pytest.skip('needs a server')", "1", True),
        ("@pytest.mark.skipif(True, reason='needs a server')\ndef test_a(): pass", "1", True),
        ("pytest.importorskip('streams.moved_module')", "1", True),
        ("def test_a(): pytest.skip('needs the public traces: see the README')", "1", False),
    ],
)
def test_only_unexpected_skips_fail_in_ci(tmp_path: Path, source: str, ci: str, is_failure: bool) -> None:
    (tmp_path / "test_example.py").write_text(f"import pytest\n{source}\n")
    environment = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode != 0, "EXPECTED_SKIP_REASONS" in result.stdout) == (is_failure, is_failure), result.stdout
