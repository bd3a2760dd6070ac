"""Adaptive conformal calibration of the peak's margin, targeting an exceedance rate of `PEAK_RISK`."""

import math
from dataclasses import dataclass

from forecasting.load.dimensions import HORIZON_SECONDS, PEAK_RISK, Floats

EXCEEDANCE_SLOPE = 2 * PEAK_RISK  # approximate decrease in the exceedance rate per unit of `stretch`
PRIOR_WINDOWS = 600.0  # weight of the uncalibrated peak, in windows
MEMORY_WINDOWS = 2500.0  # the effective sample size is capped at the larger of these two
MEMORY_SECONDS = 6 * 3600
MAX_STRETCH_CHANGE = 0.15  # per 15 minutes; limits the effect of one fleet-wide incident
MIN_STRETCH, MAX_STRETCH = -1.2, 2.0


@dataclass(slots=True)
class PeakCalibration:
    """Calibration state of one metric. `stretch` is the log of the margin multiplier.

    The field names are stored in checkpoints.
    """

    stretch: float = 0.0
    evidence: float = PRIOR_WINDOWS
    updated: float = 0.0
    windows: float = 0.0  # weighted count since the last update
    passed: float = 0.0

    def calibrate_peak(self, median_peak: Floats, peak: Floats) -> Floats:
        return median_peak + math.exp(self.stretch) * (peak - median_peak)

    def record_outcomes(self, window_count: float, exceedance_count: float) -> None:
        self.windows += window_count
        self.passed += exceedance_count

    def update_margin(self, now: float) -> None:
        """Adjust `stretch` from the recorded outcomes, if a minute has elapsed between the last update and `now`."""
        elapsed = min(abs(now - self.updated), HORIZON_SECONDS)
        if elapsed < 60 or not self.windows:
            return
        max_evidence = max(MEMORY_WINDOWS, self.windows * MEMORY_SECONDS / elapsed)
        self.evidence = min(self.evidence + self.windows, max_evidence)
        change = (self.passed - PEAK_RISK * self.windows) / (EXCEEDANCE_SLOPE * self.evidence)
        limit = MAX_STRETCH_CHANGE * elapsed / HORIZON_SECONDS
        self.stretch = min(max(self.stretch + min(max(change, -limit), limit), MIN_STRETCH), MAX_STRETCH)
        self.updated, self.windows, self.passed = now, 0.0, 0.0
