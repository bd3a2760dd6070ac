import getpass
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.live import ROOT, ContractClient, WorkerProcess
from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.slurm.cluster import SlurmCluster
from tests.streams.executors.slurm.site import SlurmSite


@pytest.fixture(scope="package")
def shared_cluster() -> Iterator[SlurmCluster]:
    with SlurmCluster(submit_filter=ROOT / "compose/slurm/job_submit.lua") as cluster:
        cluster.run_command("sacctmgr", "--immediate", "add", "account", "physics")
        cluster.add_user(getpass.getuser(), "physics")
        yield cluster


@pytest.fixture
def cluster(shared_cluster: SlurmCluster) -> Iterator[SlurmCluster]:
    yield shared_cluster
    shared_cluster.cancel_jobs()


@pytest.fixture
def site(
    cluster: SlurmCluster, shared_worker: WorkerProcess, shared_client: ContractClient, tmp_path: Path
) -> Iterator[SlurmSite]:
    cli = CliLauncher(shared_worker.kafka, tmp_path)
    yield SlurmSite(cluster, shared_worker, shared_client, cli)
    cli.close()
