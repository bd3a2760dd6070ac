"""A real Slurm cluster on loopback, run by the current user, with emulated nodes and GPUs."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import pytest

from streams.kafka.local import find_free_port
from tests.live import TIMEOUT_SECONDS, wait_until

HOST = "127.0.0.1"
DEFAULT_NODES = {"node1": (8, 4), "node2": (8, 4), "node3": (8, 0)}  # cores and GPUs
SCHEDULER_PARAMETERS = "sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1"


class SlurmCluster:
    """Without `has_accounting` it runs no slurmdbd or MariaDB. `settings` override keys of slurm.conf."""

    def __init__(
        self,
        nodes: Mapping[str, tuple[int, int]] = DEFAULT_NODES,
        has_accounting: bool = True,
        submit_filter: Path | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        launcher = shutil.which("slurmctld")
        self._packages = Path(launcher or ".").parent.with_name("slurm")
        if not (launcher and self._packages.is_dir()):
            pytest.skip("needs Slurm on PATH: see .ci/servers-slurm.sh")
        # Slurm and MUNGE have no option for a bind address other than the host name's.
        assert socket.gethostbyname(socket.gethostname()).startswith("127."), "the host name must resolve to loopback"
        self.directory = Path(mkdtemp(prefix="slurm-"))  # a Unix socket's path has at most 107 bytes
        self.config_path = self.directory / "slurm.conf"
        self.environment = os.environ | {"SLURM_CONF": str(self.config_path)}
        self._nodes, self._has_accounting, self._submit_filter = nodes, has_accounting, submit_filter
        self._settings, self._children = dict(settings or {}), dict[str, subprocess.Popen[bytes]]()
        self._address = socket.gethostbyname(socket.gethostname())
        plugins = next(self._packages.glob("usr/lib/*/slurm-wlm"))
        self._munge_socket = self.directory / "munge.sock"
        self._common = {
            "PluginDir": plugins,
            "AuthInfo": f"socket={self._munge_socket}",
            "SlurmUser": getpass.getuser(),
        }

    def __enter__(self) -> Self:
        try:
            self._start_daemons()
        except BaseException:
            self._kill_daemons()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.cancel_jobs()
        finally:
            self._kill_daemons()
            shutil.rmtree(self.directory)

    def run_command(self, *argv: object, check: bool = True) -> str:
        """Run a Slurm command against this cluster, and return its output."""
        result = subprocess.run(
            list(map(str, argv)),
            env=self.environment | {"SLURM_TIME_FORMAT": "%s"},
            cwd=self.directory,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
        assert not (check and result.returncode), f"{argv} failed: {result.stderr}"
        return result.stdout.strip()

    def submit_job(self, *flags: object, script: str = "true") -> int:
        (path := self.directory / "job.sh").write_text(f"#!/bin/sh\n{script}\n")
        return int(self.run_command("sbatch", "--parsable", "--output=/dev/null", *flags, path))

    def add_user(self, user: str, account: str, *options: str) -> None:
        """Associate `user` with `account`, and wait until the controller knows of it."""
        self.run_command("sacctmgr", "--immediate", "add", "user", user, f"account={account}", *options)
        wait_until(lambda: f"Account={account} UserName={user}(" in self.run_command("scontrol", "show", "assoc_mgr"))

    def read_begin_times(self) -> dict[str, int]:
        """Return the begin time of each pending job, array task and component, by the id that `squeue` shows."""
        flags = "--array", "--noheader", "--states=PENDING", "--Format=JobArrayID:30,EligibleTime:30"
        rows = map(str.split, self.run_command("squeue", *flags).splitlines())
        return {job_id: int(time) if time.isdigit() else 0 for job_id, time in rows}

    def read_field(self, job_id: object, field: str) -> str:
        return self.run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={field}:300")

    def wait_for_state(self, job_id: object, state: str) -> None:
        wait_until(lambda: self.read_field(job_id, "State") == state)

    def cancel_jobs(self) -> None:
        """Cancel every job, and wait until their processes have ended."""
        if job_ids := set(self.run_command("squeue", "--all", "--noheader", "--format=%F").split()):
            self.run_command("scancel", "--quiet", *job_ids, check=False)
        wait_until(lambda: not self.run_command("squeue", "--all", "--noheader"))

    def start_controller(self) -> None:
        self._spawn_daemon("slurmctld", "slurmctld", "-D")
        wait_until(lambda: self._is_listening(self._controller_port))
        wait_until(lambda: "UP" in self.run_command("scontrol", "ping", check=False))

    def save_state(self) -> None:
        """Restart the controller gracefully. It otherwise saves new jobs only after some seconds."""
        child = self._children.pop("slurmctld")
        child.terminate()
        child.wait()
        self.start_controller()

    def kill_controller(self) -> None:
        self._kill_daemon("slurmctld")

    def _start_daemons(self) -> None:
        directory = self.directory
        self.run_command("mungekey", "--create", "--keyfile=munge.key")
        files = (f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed"))
        self._spawn_daemon("munged", "munged", "--foreground", "--force", f"--socket={self._munge_socket}", *files)
        wait_until(lambda: self.run_command("munge", "--no-input", f"--socket={self._munge_socket}", check=False))
        self._controller_port, accounting_port = find_free_port(), find_free_port()
        self._write_cluster_config(accounting_port)
        if self._has_accounting:
            self._start_accounting(accounting_port)
        self.start_controller()
        for node in self._nodes:
            self._spawn_daemon(node, "slurmd", "-D", "-N", node, "-d", shutil.which("slurmstepd"))
        idle_nodes = ("sinfo", "--noheader", "--Node", "--states=idle", "--responding", "--format=%N")
        wait_until(lambda: set(self.run_command(*idle_nodes).split()) >= self._nodes.keys())

    def _write_cluster_config(self, accounting_port: int) -> None:
        directory = self.directory
        settings = self._common | {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}({self._address})",
            "SlurmctldPort": self._controller_port,
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmdUser": getpass.getuser(),
            "StateSaveLocation": directory / "state",
            "SlurmdSpoolDir": directory / "spool-%n",
            "SlurmctldPidFile": directory / "slurmctld.pid",
            "SlurmdPidFile": directory / "%n.pid",
            "SlurmdParameters": "config_overrides",
            "MailProg": "/bin/true",
            "ProctrackType": "proctrack/pgid",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "SchedulerParameters": SCHEDULER_PARAMETERS,
            "DefMemPerCPU": 512,
            "GresTypes": "gpu",
            "KillWait": 1,
            "ReturnToService": 2,
        }
        if self._submit_filter:
            settings["JobSubmitPlugins"] = "lua"
            shutil.copy(self._submit_filter, directory / "job_submit.lua")
        if self._has_accounting:
            settings |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": self._address,
                "AccountingStoragePort": accounting_port,
                "AccountingStoragePass": self._munge_socket,
                "AccountingStorageTRES": "gres/gpu",
                "AccountingStoreFlags": "job_comment",
            }
        lines, devices = [_format_settings(settings | self._settings)], []
        for node, (core_count, gpu_count) in self._nodes.items():
            address = f"NodeHostname=localhost NodeAddr={self._address} Port={find_free_port()}"
            gres = f"Gres=gpu:{gpu_count}" if gpu_count else ""
            lines.append(f"NodeName={node} {address} CPUs={core_count} RealMemory={2000 * core_count} {gres}")
            (directory / f"spool-{node}").mkdir()
            for index in range(gpu_count):
                (path := directory / f"{node}-gpu{index}").symlink_to("/dev/null")
                devices.append(f"NodeName={node} Name=gpu File={path}\n")
        lines.append("PartitionName=batch Nodes=ALL Default=YES MaxTime=7-0 State=UP")
        lines.append("PartitionName=green Nodes=ALL MaxTime=7-0 State=UP\n")
        self.config_path.write_text("\n".join(lines))
        (directory / "gres.conf").write_text("".join(devices))
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # autodetection needs systemd
        (directory / "state").mkdir()

    def _start_accounting(self, port: int) -> None:
        directory, database_port, password = self.directory, find_free_port(), secrets.token_hex(16)
        (directory / "database").mkdir()
        database = [
            *("mariadbd", "--no-defaults", f"--basedir={self._packages}/usr", f"--datadir={directory}/database"),
            *(f"--user={getpass.getuser()}", "--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0"),
            *("--innodb-use-native-aio=0", "--innodb-file-per-table=0", "--skip-name-resolve"),
        ]
        tables = (self._packages / "usr/share/mysql/mysql_system_tables.sql").read_text()
        bootstrap = f"CREATE DATABASE mysql;\nUSE mysql;\n{tables}"
        subprocess.run([*database, "--bootstrap"], input=bootstrap, text=True, check=True, capture_output=True)
        (directory / "grant.sql").write_text(f"GRANT ALL ON *.* TO slurm@'127.%' IDENTIFIED BY '{password}';\n")
        listener = f"--bind-address={HOST}", f"--port={database_port}", f"--socket={directory}/database.sock"
        self._spawn_daemon("mariadbd", *database, *listener, f"--init-file={directory}/grant.sql")
        wait_until(lambda: self._is_listening(database_port, HOST))
        settings = self._common | {
            "DbdHost": "localhost",
            "DbdPort": port,
            "CommunicationParameters": "NoInAddrAny",
            "PidFile": directory / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": HOST,
            "StoragePort": database_port,
            "StorageUser": "slurm",
            "StoragePass": password,
        }
        (path := directory / "slurmdbd.conf").write_text(_format_settings(settings))
        path.chmod(0o600)
        self._spawn_daemon("slurmdbd", "slurmdbd", "-D")
        wait_until(lambda: self._is_listening(port))

    def _is_listening(self, port: int, address: str | None = None) -> bool:
        for name, child in self._children.items():
            log = self.directory / f"{name}.log"
            assert child.poll() is None, f"{name} exited with {child.returncode}:\n{log.read_text()}"
        with socket.socket() as connection:
            return connection.connect_ex((address or self._address, port)) == 0

    def _spawn_daemon(self, name: str, *argv: object) -> None:
        with (self.directory / f"{name}.log").open("ab") as log:
            self._children[name] = subprocess.Popen(
                list(map(str, argv)), env=self.environment, cwd=self.directory, stdout=log, stderr=log
            )

    def _kill_daemon(self, name: str) -> None:
        child = self._children.pop(name)
        child.kill()
        child.wait()

    def _kill_daemons(self) -> None:
        for name in reversed(list(self._children)):
            self._kill_daemon(name)


def _format_settings(settings: Mapping[str, object]) -> str:
    return "".join(f"{key}={value}\n" for key, value in settings.items())
