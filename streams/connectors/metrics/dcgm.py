"""The supported dcgm-exporter series, with their names before and since version 4.9."""

from typing import Literal, NamedTuple

from streams.connectors.metrics.readings import MAX_GPU_MIB, MAX_GPU_WATTS

MIB_PER_BYTE = 2.0**-20
ENERGY_MILLIJOULES_SERIES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"  # a counter, read only for pods

Quantity = Literal["utilization", "mig_utilization", "memory_used", "memory_free", "watts"]


class DcgmSeries(NamedTuple):
    quantity: Quantity
    scale: float  # to a fraction, MiB or watts
    maximum: float  # after scaling; DCGM reports a missing reading as a larger number


DCGM_SERIES = {
    "DCGM_FI_DEV_GPU_UTIL_RATIO": DcgmSeries("utilization", 1, 1),
    "DCGM_FI_DEV_GPU_UTIL": DcgmSeries("utilization", 0.01, 1),
    "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": DcgmSeries("mig_utilization", 1, 1),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": DcgmSeries("mig_utilization", 1, 1),
    "DCGM_FI_DEV_FB_USED_BYTES": DcgmSeries("memory_used", MIB_PER_BYTE, MAX_GPU_MIB),
    "DCGM_FI_DEV_FB_USED": DcgmSeries("memory_used", 1, MAX_GPU_MIB),
    "DCGM_FI_DEV_FB_FREE_BYTES": DcgmSeries("memory_free", MIB_PER_BYTE, MAX_GPU_MIB),
    "DCGM_FI_DEV_FB_FREE": DcgmSeries("memory_free", 1, MAX_GPU_MIB),
    "DCGM_FI_DEV_BOARD_POWER_WATTS": DcgmSeries("watts", 1, MAX_GPU_WATTS),
    "DCGM_FI_DEV_POWER_USAGE": DcgmSeries("watts", 1, MAX_GPU_WATTS),
}
