"""The part of a node's load forecast that the scheduler uses."""

from typing import NamedTuple


class LoadForecastSummary(NamedTuple):
    """CPU load as fractions of the node, excluding bronze jobs placed by Lowtide."""

    node: str
    issue_time: float
    sample_time: float  # of the latest sample
    sample_value: float
    next_p50: float  # forecast of the next sample
    next_p90: float
    peak: float
    model: str
