"""A single-host installation, controlled only through the command line, HTTP and the public topics."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Self
from urllib.request import urlopen

from streams.kafka.local import find_free_port
from tests.live import LOWTIDE, ROOT, TIMEOUT_SECONDS, TopicReader, wait_until

# Records each start, and then blocks while its file in `holds/` exists.
JOB_SCRIPT = 'echo >> "runs/$LOWTIDE_JOB"; while [ -e "holds/$LOWTIDE_JOB" ]; do sleep 0.2; done; exit "$1"'


class Installation:
    """A Lowtide installation whose new processes run the source in `source_directory`."""

    def __init__(self, directory: Path, config: str = "") -> None:
        self.directory, self.source_directory = directory, ROOT
        self.data_directory = directory / "lowtide-data"
        self._http_port, self._kafka_port = find_free_port(), find_free_port()
        self.broker, self._url = f"127.0.0.1:{self._kafka_port}", f"http://127.0.0.1:{self._http_port}"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        for name in ("runs", "holds"):
            (directory / name).mkdir(parents=True)
        (directory / "lowtide.toml").write_text(f"[kafka]\npartitions = 1\n{config}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.directory / "holds")
        for process in self._processes.values():
            process.kill()
            process.wait()
        for log_file in sorted(self.directory.glob("*.log")):
            print(f"--- {log_file.name}\n{log_file.read_text()}")  # pytest shows it if the test fails

    def start_server(self, *flags: str) -> None:
        """Start `lowtide serve` and wait until it is ready. It runs a local Kafka unless `flags` name a broker."""
        self._start_process("server", "serve", "--port", self._http_port, "--kafka-port", self._kafka_port, *flags)
        self.wait_for_response("/readyz")

    def start_agent(self, node: str, *flags: object) -> None:
        self._start_process(node, "agent", "--node", node, "--broker", self.broker, "--interval", 1, *flags)

    def stop_process(self, name: str) -> None:
        """Terminate the process `name`, which is `server` or an agent's node name, and assert exit code 0."""
        self._processes[name].terminate()
        assert self._processes.pop(name).wait(TIMEOUT_SECONDS) == 0

    def start_command(
        self, *arguments: object, stdin: Any = subprocess.PIPE, cwd: Path | None = None, variables: Any = ()
    ) -> subprocess.Popen[str]:
        """Start `lowtide` with `arguments` and additional environment `variables`. Its output goes to pipes."""
        addresses = {"LOWTIDE_BROKER": self.broker, "LOWTIDE_URL": self._url}
        return subprocess.Popen(
            [*LOWTIDE, *map(str, arguments)],
            cwd=cwd or self.directory,
            env=self._build_environment() | addresses | dict(variables),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_command(self, *arguments: object, input_text: str = "") -> str:
        process = self.start_command(*arguments)
        stdout, stderr = process.communicate(input_text)
        assert process.returncode == 0, stdout + stderr
        return stdout

    def send_events(self, *events: dict[str, Any]) -> None:
        self.run_command("submit", input_text=json.dumps(events))

    def submit_job(self, job: str, *flags: object, blocking: bool = False, exit_code: int = 0) -> None:
        """Submit the command job `job` with `flags`. If `blocking`, it runs until `finish_job` is called."""
        if blocking:
            (self.directory / "holds" / job).touch()
        self.run_command("submit", "--job", job, *flags, "--", "sh", "-c", JOB_SCRIPT, "sh", exit_code)

    def finish_job(self, job: str) -> None:
        (self.directory / "holds" / job).unlink()

    def count_runs(self) -> dict[str, int]:
        return {file.name: len(file.read_text()) for file in (self.directory / "runs").iterdir()}

    def wait_for_start(self, job: str) -> None:
        wait_until(lambda: self.count_runs().get(job))

    def wait_for_response(self, path: str, **expected_fields: Any) -> Any:
        """Poll `path` until its JSON body contains `expected_fields`, and return the body."""
        body: Any = None

        def has_expected_fields() -> bool:
            nonlocal body
            assert self._processes["server"].poll() is None, "the server has exited"
            try:
                with urlopen(self._url + path, timeout=30) as response:
                    body = json.load(response)
            except OSError:
                return False
            return expected_fields.items() <= body.items()

        try:
            wait_until(has_expected_fields)
        except AssertionError as error:
            raise AssertionError(f"{path} never had {expected_fields} ({error}): {body}") from None
        return body

    def read_metric(self, name: str) -> float:
        with urlopen(f"{self._url}/metrics", timeout=30) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def read_decisions(self, last_ended_job: str) -> list[dict[str, Any]]:
        """Return the published decisions, at least up to the `end` decision of `last_ended_job`."""
        reader = TopicReader(self.broker, "lowtide.decisions")
        try:
            reader.wait_for_values(type="end", job=last_ended_job)
            return reader.values
        finally:
            reader.close()

    def _start_process(self, name: str, *arguments: object) -> None:
        command, environment = [*LOWTIDE, *map(str, arguments)], self._build_environment()
        with (self.directory / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                command, cwd=self.directory, env=environment, stdout=log, stderr=log
            )

    def _build_environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LOWTIDE_")}
        return inherited | {
            "PYTHONPATH": str(self.source_directory),
            "XDG_CONFIG_HOME": str(self.directory / "config"),
            "XDG_STATE_HOME": str(self.directory / "state"),
        }
