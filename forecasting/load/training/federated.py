"""Local training at a federation site: fine-tuning, with weights synchronized after each round."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from forecasting.errors import ForecastError
from forecasting.load.dimensions import Floats
from forecasting.load.model import Model
from forecasting.load.network import HybridNetwork
from forecasting.load.series import LoadSeries
from forecasting.load.training.corpus import TrainingCorpus
from forecasting.load.training.loop import FINE_TUNE, fit_network
from forecasting.load.training.promotion import HOLDOUT_SHARE

AverageFunction = Callable[[Floats], Floats]
"""Takes this site's weight update, and returns the mean update of all sites."""


def get_weights(network: HybridNetwork) -> Floats:
    return parameters_to_vector(network.parameters()).detach().cpu().numpy()


def build_model(weights: Floats, template: Model) -> Model:
    network = Model(template.weights).network
    _set_weights(network, weights)
    return Model.from_network(network)


def _set_weights(network: HybridNetwork, weights: Floats) -> None:
    parts = torch.split(torch.tensor(weights), [parameter_tensor.numel() for parameter_tensor in network.parameters()])
    for parameter, part in zip(network.parameters(), parts, strict=True):
        parameter.data.copy_(part.view_as(parameter))


def build_local_corpus(series: Sequence[LoadSeries], seed: int) -> TrainingCorpus:
    """Return a training corpus of `series` without the holdout period."""
    training_series = [parameter_tensor.take_prefix(1 - HOLDOUT_SHARE) for parameter_tensor in series]
    site_seed = zlib.crc32(training_series[0].values.tobytes()) + (seed << 32)  # distinct synthetic data per site
    return TrainingCorpus(training_series, FINE_TUNE.real_share, FINE_TUNE.augmented_share, site_seed)


def train_in_rounds(corpus: TrainingCorpus, base: Model, rounds: int, steps: int, average: AverageFunction) -> Model:
    """Return `base` fine-tuned for `rounds` of `steps`, applying `average` to the update after each round.

    One optimizer and learning rate schedule span all rounds, because resetting them destabilizes training.
    """
    network, global_weights = Model(base.weights).network, get_weights(base.network)

    def synchronize_weights(completed_steps: int) -> None:
        nonlocal global_weights
        if completed_steps % steps == 0:
            update = get_weights(network) - global_weights
            if not np.isfinite(update).all():  # undetectable after masking
                raise ForecastError("Training on this history gave weights that are not finite. Check its values.")
            global_weights = global_weights + average(update)
            _set_weights(network, global_weights)

    torch.set_flush_denormal(True)
    try:
        fit_network(network, replace(FINE_TUNE, steps=rounds * steps), corpus, synchronize_weights)
    finally:
        torch.set_flush_denormal(False)
    return Model.from_network(network)
