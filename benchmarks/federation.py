"""Compares three-site federated training with local and centralized training: python -m benchmarks.federation.

All start from the shipped weights. A site alone trains on as many batches as it does in the federation, and the pooled
model on as many as all sites together. Each is scored on the last fifth of each trace, which none of them saw.
"""

import argparse
import secrets
from collections import defaultdict
from concurrent.futures import Executor
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks.seeds import format_percent_interval
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries
from forecasting.load.training.promotion import evaluate_candidate
from forecasting.load.training.trainer import train_model
from streams.history import read_history
from streams.offline.federation.coordinator import FederationConfig, start_coordinator
from streams.offline.federation.server import ListenAddress
from streams.offline.federation.site import CoordinatorAddress, train_federated_model
from streams.runtime.process_pool import open_process_pool
from streams.runtime.text import format_table

TRACES = ("alibaba2018_machines", "alibaba_genai_gpu", "bitbrains_rnd")


@cache
def load_series(path: Path) -> list[LoadSeries]:
    return read_history(path).series


def run_site(path: Path, address: CoordinatorAddress) -> None:
    train_federated_model(load_series(path), address)


def train_federated(pool: Executor, paths: list[Path], plan: FederationConfig) -> Model:
    token = secrets.token_hex()
    with start_coordinator(plan, ListenAddress(), token) as coordinator:
        sites = [pool.submit(run_site, path, CoordinatorAddress(coordinator.server.url, token)) for path in paths]
        return coordinator.run_rounds(lambda *_: [future.result() for future in sites if future.done()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", default=TRACES, metavar="TRACE", help="one for each site")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the directory of traces")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=12, help="batches in a site's round")
    parser.add_argument("--windows", type=int, default=3000, help="scored on each trace")
    options = parser.parse_args()
    torch.set_num_threads(1)
    paths = [options.shared / f"data/load/{trace}.parquet" for trace in options.traces]
    sites, base = dict(zip(options.traces, map(load_series, paths), strict=True)), Model.load()
    steps, losses = options.rounds * options.steps, defaultdict(list)
    with open_process_pool(len(sites)) as pool:
        for seed in range(options.seeds):
            models = {
                "federated": train_federated(
                    pool, paths, FederationConfig(base, len(sites), options.rounds, options.steps, seed)
                )
            }
            models |= {
                f"{trace} alone": train_model(site_series, base, steps=steps, seed=seed)
                for trace, site_series in sites.items()
            }
            pooled = [series for site_series in sites.values() for series in site_series]
            models["pooled"] = train_model(pooled, base, steps=steps * len(sites), seed=seed)
            for name, model in models.items():
                losses[name].append(
                    [
                        1 - evaluate_candidate(model, base, test_series, options.windows).gain
                        for test_series in sites.values()
                    ]
                )
            print(f"seed {seed}:", {name: np.round(rows[-1], 4).tolist() for name, rows in losses.items()}, flush=True)
    print_losses(list(sites), {name: np.array(rows) for name, rows in losses.items()})
    print(f"The shipped model is {base.version}.")


def print_losses(traces: list[str], losses: dict[str, np.ndarray]) -> None:
    """Print `losses`, which are indexed by [seed, trace] and relative to the shipped model's loss."""
    print("\nPinball loss against the shipped model, % change with 95% intervals")
    rows = [
        (name, *map(format_percent_interval, (loss - 1).T), format_percent_interval(loss.mean(1) - 1))
        for name, loss in losses.items()
    ]
    print(*format_table(("Model", *traces, "Mean"), rows), sep="\n")
    print("\nThe federated model against each site's own, % change")
    rows = []
    for index, trace in enumerate(traces):
        changes = losses["federated"] / losses[f"{trace} alone"] - 1
        other_site_changes = np.delete(changes, index, 1).mean(1)
        rows.append(
            (
                trace,
                format_percent_interval(other_site_changes),
                (other_site_changes < 0).sum(),
                format_percent_interval(changes[:, index]),
            )
        )
    print(*format_table(("Site", "On the other sites' data", "Seeds won", "On its own"), rows), sep="\n")


if __name__ == "__main__":
    main()
