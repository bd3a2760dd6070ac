import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streams.offline.federation  # noqa: F401 - disables telemetry before flwr is imported
from forecasting.load.model import Model
from forecasting.load.training.federated import build_local_corpus, build_model, get_weights, train_in_rounds
from policies.errors import LowtideError
from tests.forecasting.load.synthetic_loads import START, build_series, generate_hourly_job_load
from tests.streams.offline.simulation.event_files import invoke_cli, invoke_cli_json

pytest.importorskip("flwr", reason="needs the federate extra")

from streams.offline.federation import site
from streams.offline.federation.coordinator import FederationConfig, start_coordinator
from streams.offline.federation.protocol import TOKEN_VARIABLE, FailureNotice, decode_frame
from streams.offline.federation.server import ListenAddress

TOKEN = "a-token-for-the-tests"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stub_training(monkeypatch):
    """Replace training with a constant update: the site's first value divided by 100."""

    def train_stub(corpus, base, rounds, steps, average):
        weights = get_weights(base.network)
        for _ in range(rounds):
            weights = weights + average(np.full_like(weights, corpus.real[0].values[0] / 100))
        return build_model(weights, base)

    monkeypatch.setattr(site, "train_in_rounds", train_stub)


def write_history(seed: int, minutes: int = 1500) -> str:
    times = pd.to_datetime(START + 60 * np.arange(minutes), unit="s")
    pd.DataFrame({"unique_id": "n", "ds": times, "cpu": generate_hourly_job_load(minutes, seed)}).to_csv(
        f"{seed}.csv", index=False
    )
    return f"{seed}.csv"


def start_sites(pool, address, levels):
    return [pool.submit(site.join_federation, [build_series(np.full(100, level))], address) for level in levels]


def create_tls_address() -> ListenAddress:
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the test certificate")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=hub"
    subprocess.run(
        ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    return ListenAddress(cert_file=Path("cert.pem"), key_file=Path("key.pem"))


def test_authenticated_tls_sites_receive_the_averaged_model(stub_training):
    base = Model.load()
    with (
        ThreadPoolExecutor(3) as pool,
        start_coordinator(FederationConfig(base, 3, 2, 1), create_tls_address(), TOKEN) as coordinator,
    ):
        url = coordinator.server.url
        for address, message in (
            (site.CoordinatorAddress(url, TOKEN), "Cannot trust"),
            (site.CoordinatorAddress(url, "another-token-altogether", Path("cert.pem")), "refused the token"),
            (site.CoordinatorAddress(url.replace("wss", "ws"), TOKEN), "check ws:// against wss://"),
        ):
            with pytest.raises(LowtideError, match=message):
                site.join_federation([build_series(generate_hourly_job_load(100))], address)
        sites = start_sites(pool, site.CoordinatorAddress(url, TOKEN, Path("cert.pem")), (0.1, 0.2, 0.9))
        model = coordinator.run_rounds(lambda *_: None)
        assert {future.result().model.version for future in sites} == {model.version}
    assert np.median(get_weights(model.network) - get_weights(base.network)) == pytest.approx(2 * 0.004, abs=1e-4)


@pytest.mark.slow
def test_join_command_writes_and_evaluates_the_model(stub_training):
    with (
        ThreadPoolExecutor(3) as pool,
        start_coordinator(FederationConfig(Model.load(), 3, 1, 1), ListenAddress(), TOKEN) as coordinator,
    ):
        start_sites(pool, site.CoordinatorAddress(coordinator.server.url, TOKEN), (0.9, 0.9))
        model = pool.submit(coordinator.run_rounds, lambda *_: None)
        result = invoke_cli_json(
            "federate", "join", write_history(0), "--coordinator", coordinator.server.url, **{TOKEN_VARIABLE: TOKEN}
        )
    assert Path(result["out"]).read_bytes() == model.result().weights
    assert not result["verdict"]["wins"]  # all weights were shifted by the same constant


@pytest.mark.slow
def test_coordinate_command_listens_on_loopback_and_writes_the_sites_model(stub_training):
    arguments = [sys.executable, "-m", "streams.cli", "federate", "coordinate", "--sites=3", "--rounds=1", "--port=0"]
    environment = os.environ | {TOKEN_VARIABLE: TOKEN}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Listening")).split()[-1]
            assert url.startswith("ws://127.0.0.1:")
            with ThreadPoolExecutor(3) as pool:
                models = {
                    future.result().model.weights
                    for future in start_sites(pool, site.CoordinatorAddress(url, TOKEN), [0.5] * 3)
                }
            assert process.wait() == 0
        finally:
            process.kill()
    assert models == {Path("federated.safetensors").read_bytes()}


@pytest.mark.parametrize("sites", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_training_continues_after_a_disconnect_only_with_three_sites(stub_training, sites):
    config = FederationConfig(Model.load(), sites, 1, 1)
    with ThreadPoolExecutor(sites) as pool, ExitStack() as stack:
        with start_coordinator(config, ListenAddress(), TOKEN) as coordinator:
            address = site.CoordinatorAddress(coordinator.server.url, TOKEN)
            disconnecting_site, other_sites = (
                address.open_connection(stack),
                start_sites(pool, address, [0.5] * (sites - 1)),
            )
            pool.submit(lambda: (disconnecting_site.recv(), disconnecting_site.recv(), disconnecting_site.close()))
            if sites == 3:
                with pytest.raises(LowtideError, match="too few sites are left"):
                    coordinator.run_rounds(lambda *_: None)
            else:
                coordinator.run_rounds(lambda *_: None)
        assert [future.exception() is None for future in other_sites] == [sites == 4] * (sites - 1)


def test_timed_out_and_surplus_sites_receive_the_disconnect_reason():
    with (
        ExitStack() as stack,
        start_coordinator(FederationConfig(Model.load(), 3, 1, 1, timeout=0.01), ListenAddress(), TOKEN) as coordinator,
    ):
        address, silent = site.CoordinatorAddress(coordinator.server.url, TOKEN), []
        for _ in range(3):
            silent.append(address.open_connection(stack))
            silent[-1].recv()
        with pytest.raises(LowtideError, match="already has all its sites"):
            site.join_federation([build_series(generate_hourly_job_load(100))], address)
        with pytest.raises(LowtideError, match="0 of 3"):
            coordinator.run_rounds(lambda *_: None)
        assert [decode_frame(frame) for frame in silent[0]][-1] == FailureNotice(
            "This site took over 0.01 s to answer."
        )


def test_local_corpus_excludes_the_holdout():
    assert [
        len(future.values) for future in build_local_corpus([build_series(generate_hourly_job_load(1000))], 0).real
    ] == [800]


@pytest.mark.slow
def test_site_replaces_its_update_with_the_mean():
    base, updates = Model.load(), []
    corpus = build_local_corpus([build_series(generate_hourly_job_load(1000))], 0)
    model = train_in_rounds(corpus, base, 2, 2, lambda update: updates.append(update) or np.zeros_like(update))
    assert [update.any() for update in updates] == [True, True]
    assert model.version == base.version


@pytest.mark.slow
def test_three_processes_train_one_model_that_can_forecast():
    result = invoke_cli_json("federate", "local", *map(write_history, range(3)), "--rounds", 2, "--steps", 3)
    assert Model.load(result["out"]).version == result["version"] != Model.load().version
    assert [verdict["windows"] > 200 for verdict in result["verdicts"].values()] == [True] * 3
    assert invoke_cli("forecast", "0.csv", "--model", result["out"], "--out", "next.csv").exit_code == 0


@pytest.mark.slow
def test_local_federation_reports_the_error_of_a_failed_site():
    result = invoke_cli("federate", "local", write_history(0), write_history(1), write_history(2, minutes=10))
    assert "2.csv: No series is long enough" in result.output
    assert not Path("federated.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (("coordinate", "--sites", 3), "short", f"Set {TOKEN_VARIABLE}"),
        (("coordinate", "--sites", 2), TOKEN, "not in the range"),
        (("coordinate", "--sites", 3, "--cert-file", "0.csv"), TOKEN, "not a PEM certificate"),
        (("coordinate", "--sites", 3, "--out", "0.csv"), TOKEN, "Add --overwrite"),
        (("join", "0.csv", "--coordinator", "127.0.0.1:6070"), TOKEN, "wss://HOST:PORT"),
        (("local", "0.csv", "0.csv", "0.csv"), TOKEN, "different histories"),
    ],
)
def test_invalid_options_are_rejected(arguments, token, message):
    write_history(0, minutes=10)
    result = invoke_cli("federate", *arguments, **{TOKEN_VARIABLE: token})
    assert result.exit_code != 0
    assert message in result.output


def test_any_address_but_loopback_needs_tls():
    with pytest.raises(LowtideError, match="needs TLS"):
        ListenAddress("0.0.0.0").build_tls_context()
    with pytest.raises(LowtideError, match="needs TLS"):
        site.CoordinatorAddress("ws://coordinator.invalid:6070", TOKEN).build_tls_context()
