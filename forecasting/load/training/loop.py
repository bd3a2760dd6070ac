"""The training loop, for both training from scratch and fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from forecasting.load.dimensions import QUANTILE_LEVELS
from forecasting.load.features import INPUT_NAMES
from forecasting.load.network import PEAK_LEVELS, HybridNetwork
from forecasting.load.training.corpus import TrainingBatch, TrainingCorpus

LEVEL_WEIGHTS = (0.35, 1.0, 0.45)
PEAK_WEIGHTS = (0.1, 0.3, 2.0)
LOSS_SCALE_FLOOR = 0.003  # share of the metric's range; series with lower volatility are down-weighted


@dataclass(frozen=True, slots=True)
class TrainingConfig:
    steps: int
    learning_rate: float
    real_share: float  # share of real series; the rest are synthetic
    augmented_share: float
    batch_size: int = 512
    weight_decay: float = 0.03


FROM_SCRATCH = TrainingConfig(steps=5_000, learning_rate=2e-3, real_share=0.4, augmented_share=0.65)
FINE_TUNE = TrainingConfig(steps=600, learning_rate=3e-4, real_share=0.8, augmented_share=0.1)


class _SinglePrecision(TorchFunctionMode):
    """Replaces Muon's hard-coded bfloat16 with float32, because most CPUs emulate bfloat16 slowly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        float32_kwargs = {
            name: torch.float32 if value is torch.bfloat16 else value for name, value in (kwargs or {}).items()
        }
        return func(*args, **float32_kwargs)


def compute_pinball_loss(error: Tensor, levels: Tensor) -> Tensor:
    return torch.maximum(levels * error, (levels - 1) * error)


def compute_batch_loss(network: HybridNetwork, batch: TrainingBatch, device: torch.device) -> Tensor:
    """Return the pinball loss of the quantiles and peaks of `network`, summed over `batch`."""
    *inputs, last, scale, unit = (torch.from_numpy(part).to(device) for part in batch.inputs)
    output = network(*inputs[: len(INPUT_NAMES)])
    targets = (torch.from_numpy(batch.targets).to(device) - last[:, None]) / scale[:, None]
    constant = targets.new_tensor
    path_loss = compute_pinball_loss(targets[..., None] - output.quantiles, constant(QUANTILE_LEVELS)).mean(
        1
    ) @ constant(LEVEL_WEIGHTS)
    peak_loss = compute_pinball_loss(targets.amax(1, keepdim=True) - output.peaks, constant(PEAK_LEVELS)) @ constant(
        PEAK_WEIGHTS
    )
    return ((path_loss + peak_loss) * scale / (scale + LOSS_SCALE_FLOOR * unit)).sum()


def fit_network(
    network: HybridNetwork, config: TrainingConfig, corpus: TrainingCorpus, on_step: Callable[[int], None]
) -> None:
    """Train `network` in place on `corpus`, on a GPU if available, and move it back to the CPU."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device).train()
    optimizers = _build_optimizers(network, config)
    for step, batch in zip(range(config.steps), corpus.generate_batches(config.batch_size), strict=False):
        network.zero_grad()
        for sub_batch in batch:
            (compute_batch_loss(network, sub_batch, device) / config.batch_size).backward()  # type: ignore[no-untyped-call]
        if nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = config.learning_rate * _get_learning_rate_factor(step, config.steps)
                with _SinglePrecision():
                    optimizer.step()
        on_step(step + 1)
    network.cpu().eval()


def _get_learning_rate_factor(step: int, steps: int) -> float:
    """Return the learning rate multiplier at `step`: warm-up, constant, then linear decay over half of `steps`."""
    return min((step + 1) / min(steps / 50, 100), 1.0, 2 * (steps - step) / steps)


def _build_optimizers(network: HybridNetwork, config: TrainingConfig) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weight matrices, where it converges faster, and AdamW for other parameters."""
    hidden_matrices: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, weights in network.named_parameters():
        is_hidden_matrix = weights.ndim == 2 and min(weights.shape) >= 12 and "kind" not in name
        (hidden_matrices if is_hidden_matrix else other_parameters).append(weights)
    return [
        torch.optim.Muon(hidden_matrices, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, weight_decay=0, fused=True),
    ]
