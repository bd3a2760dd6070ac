"""Trains a model on the series without their holdout period."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from forecasting.load.model import Model
from forecasting.load.network import HybridNetwork
from forecasting.load.series import LoadSeries
from forecasting.load.training.corpus import TrainingCorpus
from forecasting.load.training.loop import FINE_TUNE, FROM_SCRATCH, fit_network
from forecasting.load.training.promotion import HOLDOUT_SHARE

StepCallback = Callable[[int, int], None]
"""Called with the completed and total step counts."""


def train_model(
    series: Sequence[LoadSeries],
    base: Model | None,
    *,
    steps: int | None = None,
    seed: int = 0,
    progress: StepCallback = lambda done, total: None,
    new_network: Callable[[], HybridNetwork] = HybridNetwork,
) -> Model:
    """Return `base` fine-tuned on `series`, or a new model if `base` is None. Deterministic per `seed` and machine."""
    config = FINE_TUNE if base else FROM_SCRATCH
    config = replace(config, steps=steps or config.steps)
    corpus = TrainingCorpus(
        [load_series.take_prefix(1 - HOLDOUT_SHARE) for load_series in series],
        config.real_share,
        config.augmented_share,
        seed,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = copy.deepcopy(base.network) if base else new_network()
    torch.set_flush_denormal(True)  # denormal gradients are slow on CPUs
    try:
        fit_network(network, config, corpus, lambda done: progress(done, config.steps))
    finally:
        torch.set_flush_denormal(False)
    return Model.from_network(network)
