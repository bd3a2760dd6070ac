import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from streams.kafka.local import find_free_port

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the agent needs Linux")
def test_tutorial_commands_run_unmodified(tmp_path):
    kafka_port, http_port = find_free_port(), find_free_port()
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)).replace("6066", str(http_port))
    script = script.replace(
        "lowtide serve", f"env -u LOWTIDE_BROKER lowtide serve --kafka-port {kafka_port} --port {http_port}"
    )
    script = script.replace(
        "lowtide audit verify", "lowtide report --job train --json > saving.json; lowtide audit verify"
    )
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LOWTIDE_BROKER": f"127.0.0.1:{kafka_port}",
        "LOWTIDE_URL": f"http://127.0.0.1:{http_port}",
    }
    with (tmp_path / "output").open("w") as output_file:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=tmp_path,
            env=environment,
            stdout=output_file,
            stderr=output_file,
            start_new_session=True,
        )
    try:
        exit_code = shell.wait(400)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
    output = (tmp_path / "output").read_text()
    assert exit_code == 0, output
    for expected in (
        r"seed 0, epoch 2",
        r"slow has failed \(out of time\)",
        r"sweep +failed \(3/4 finished, 1 failed\)",
        r"the loss is NaN",
        r"seed 2, epoch 2",
        r"train is waiting \(carbon\)",
        r"nightly +0 22 \* \* \*",
    ):
        assert re.search(expected, output), output
    assert json.loads((tmp_path / "saving.json").read_text())["carbon_saved_kg"] > 0, output
    assert "<svg" in (tmp_path / "replay.html").read_text()
