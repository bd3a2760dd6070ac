"""The hybrid network: an LSTM over recent values, attention over the analogs, and quantile heads.

Submodule and parameter attribute names are the tensor names in weights files.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention, softplus

from forecasting.load.analogs import ANALOG_COUNT, CHANNEL_COUNT, TRAIT_COUNT
from forecasting.load.dimensions import HORIZON_STEPS, PEAK_RISK
from forecasting.load.features import LEVEL_COUNT, RECENT_STEPS, SUMMARY_SIZE

PATCH_STEPS = 8
TOKEN_WIDTH, STATE_WIDTH, TRUNK_WIDTH, STEP_WIDTH = 32, 48, 176, 64
PEAK_LEVELS = (0.5, 0.9, 1 - PEAK_RISK)
SOURCE_COUNT = 2 * ANALOG_COUNT + LEVEL_COUNT + 1  # component forecasts of the median
MAX_OUTPUT = 10.0  # in asinh units; keeps sinh finite


class NetworkOutput(NamedTuple):
    """Monotonic quantiles, relative to the last value and in units of the series' scale."""

    quantiles: Tensor  # [series, step, 3]
    peaks: Tensor  # [series, PEAK_LEVELS]
    blend: Tensor  # [series, step, SOURCES], which sums to 1


class ResidualBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.layers(inputs)  # type: ignore[no-any-return]


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        split = self.project(self.norm(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(split[0], split[1], split[2])
        return tokens + self.merge(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class HybridNetwork(nn.Module):
    """The load network. `lstm` and `attention` can be disabled for ablation studies."""

    def __init__(self, *, lstm: bool = True, attention: bool = True) -> None:
        super().__init__()
        self.lstm = nn.LSTM(PATCH_STEPS, STATE_WIDTH, batch_first=True) if lstm else None
        self.read = nn.Linear(SUMMARY_SIZE + STATE_WIDTH, TRUNK_WIDTH)
        self.series_token = nn.Linear(TRUNK_WIDTH, TOKEN_WIDTH)
        self.echo_token = nn.Linear(TRAIT_COUNT, TOKEN_WIDTH)
        self.echo_kind = nn.Parameter(0.3 * torch.randn(ANALOG_COUNT, TOKEN_WIDTH))
        self.attention = SelfAttention(TOKEN_WIDTH, 2) if attention else nn.Identity()
        self.token_mix = ResidualBlock(TOKEN_WIDTH, 2 * TOKEN_WIDTH)
        self.trust = nn.Linear(TOKEN_WIDTH, 6)
        self.gather = nn.Linear(TOKEN_WIDTH + 3 * ANALOG_COUNT, TRUNK_WIDTH)
        self.trunk = nn.Sequential(
            ResidualBlock(TRUNK_WIDTH, TRUNK_WIDTH), ResidualBlock(TRUNK_WIDTH, TRUNK_WIDTH), nn.LayerNorm(TRUNK_WIDTH)
        )
        self.steer = nn.Linear(TRUNK_WIDTH, 2 * STEP_WIDTH)
        self.step_kind = nn.Parameter(0.3 * torch.randn(HORIZON_STEPS, STEP_WIDTH))
        self.step_read = nn.Linear(ANALOG_COUNT * CHANNEL_COUNT + 1, STEP_WIDTH)
        self.step_mix = nn.Linear(STEP_WIDTH, STEP_WIDTH)
        self.step_out = nn.Linear(STEP_WIDTH, SOURCE_COUNT + 3)
        self.peak = nn.Sequential(
            nn.Linear(TRUNK_WIDTH + STEP_WIDTH + 1, 80), nn.GELU(), nn.Linear(80, len(PEAK_LEVELS))
        )

    def forward(self, summary: Tensor, recent: Tensor, traits: Tensor, paths: Tensor, linear: Tensor) -> NetworkOutput:
        if self.lstm is None:
            state = summary.new_zeros(summary.shape[0], STATE_WIDTH)
        else:
            state = self.lstm(recent.reshape(-1, RECENT_STEPS // PATCH_STEPS, PATCH_STEPS))[0][:, -1]
        series = gelu(self.read(torch.cat([summary, state], 1)))

        series_token = self.series_token(series)[:, None]
        tokens = torch.cat([series_token, self.echo_token(traits) + self.echo_kind + series_token], 1)
        tokens = self.token_mix(self.attention(tokens))
        analog_logits, gate, analog_summaries = self.trust(tokens[:, 1:]).split([2, 1, 3], 2)
        series = self.trunk(series + self.gather(torch.cat([tokens[:, 0], analog_summaries.flatten(1)], 1)))

        gain, shift = self.steer(series)[:, None].chunk(2, 2)
        gated_paths = torch.cat([(paths * gate.sigmoid()[:, None]).flatten(2), linear[..., None]], 2)
        steps = (self.step_read(gated_paths) + self.step_kind[: paths.shape[1]]) * (1 + gain) + shift
        steps = gelu(self.step_mix(gelu(steps)))
        logits, correction, lower_width, upper_width = self.step_out(steps).split([SOURCE_COUNT, 1, 1, 1], 2)

        # The median is a convex combination of simple forecasts, which generalizes to unseen fleets.
        levels = summary[:, None, :LEVEL_COUNT].expand(-1, paths.shape[1], -1)
        sources = torch.cat([paths[..., :2].flatten(2), levels, linear[..., None]], 2)
        blend = (logits + nn.functional.pad(analog_logits.flatten(1), (0, LEVEL_COUNT + 1))[:, None]).softmax(2)
        median = (blend * sources).sum(2, keepdim=True) + 0.3 * correction
        quantiles = torch.cat([median - softplus(lower_width), median, median + softplus(upper_width)], 2)

        max_median = median.amax(1)
        increments = softplus(self.peak(torch.cat([series, steps.amax(1), max_median], 1))).cumsum(1)
        peaks = max_median.detach() + increments
        return NetworkOutput(
            quantiles.clamp(-MAX_OUTPUT, MAX_OUTPUT).sinh(), peaks.clamp(-MAX_OUTPUT, MAX_OUTPUT).sinh(), blend
        )
