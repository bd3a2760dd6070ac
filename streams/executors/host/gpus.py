"""Discovers NVIDIA GPUs and MIG instances through NVML."""

import logging
from typing import Any, NamedTuple

import pynvml

from policies.errors import LowtideError
from streams.runtime.error_logs import log_failure

log = logging.getLogger(__name__)

# A healthy device returns these for an unsupported query, such as the memory or utilization of a MIG card.
UNSUPPORTED_QUERY_ERRORS = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission)
# Drivers report a card that has fallen off the bus as lost or as an unknown error. The last two are for a stale handle.
LOST_DEVICE_ERRORS = (
    pynvml.NVMLError_GpuIsLost,
    pynvml.NVMLError_Unknown,
    pynvml.NVMLError_ResetRequired,
    pynvml.NVMLError_NotFound,
    pynvml.NVMLError_InvalidArgument,
)


class Gpu(NamedTuple):
    """A whole card, or one MIG instance of a card."""

    card_index: int  # as `nvidia-smi` numbers it
    card_uuid: str
    uuid: str
    model: str
    memory_bytes: int | None
    handle: Any
    is_mig: bool


class GpuInventory(NamedTuple):
    gpus: list[Gpu | None]  # None for a card that NVML cannot query
    has_stable_indexes: bool  # whether CUDA's device indexes equal `card_index`


def discover_gpus(visible_devices: str | None) -> GpuInventory:
    """Return the devices selected by `visible_devices`, a value of CUDA_VISIBLE_DEVICES. Raises LowtideError."""
    try:
        pynvml.nvmlInit()
        card_count = pynvml.nvmlDeviceGetCount()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return GpuInventory([], has_stable_indexes=True)
    except pynvml.NVMLError as error:
        raise LowtideError(f"The NVIDIA driver does not respond ({error}): check `nvidia-smi`.") from None
    cards = [_read_card(index) for index in range(card_count)]
    has_stable_indexes = all(card and not card[0].is_mig for card in cards)
    if visible_devices is None:
        return GpuInventory([gpu for card in cards for gpu in _expand_card(card)], has_stable_indexes)
    return GpuInventory(_select_visible(cards, visible_devices), has_stable_indexes)


def is_lost(gpu: Gpu) -> bool:
    """Return whether `gpu` is unreachable or, for a MIG instance, has been destroyed."""
    try:
        _read_memory(gpu.handle)
    except LOST_DEVICE_ERRORS as error:
        log.warning("GPU %d (%s) is no longer offered: %s. Check `nvidia-smi`.", gpu.card_index, gpu.uuid, error)
        return True
    except pynvml.NVMLError as error:
        log_failure(f"The state of GPU {gpu.card_index} cannot be read.", error)
    return False


def read_utilization(gpu: Gpu) -> float | None:
    """Return the utilization of `gpu` from 0 to 1, or None if it reports none, as with a MIG instance."""
    if gpu.is_mig:
        return None
    try:
        return float(pynvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu / 100)
    except UNSUPPORTED_QUERY_ERRORS:
        return None
    except pynvml.NVMLError as error:
        log_failure(f"The utilization of GPU {gpu.card_index} cannot be read.", error)
        return None


def _read_card(index: int) -> list[Gpu] | None:
    """Return the card at `index` or its MIG instances, or None if NVML cannot query it."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card_uuid, is_mig = pynvml.nvmlDeviceGetUUID(handle), _is_mig_enabled(handle)
        gpus = []
        for device in _list_mig_handles(handle) if is_mig else [handle]:
            uuid, model = pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device)
            gpus.append(Gpu(index, card_uuid, uuid, model, _read_memory(device), device, is_mig))
    except pynvml.NVMLError as error:
        log.warning("GPU %d is not offered: %s. Check `nvidia-smi`.", index, error)
        return None
    if not gpus:
        log.warning("GPU %d is not offered: MIG is enabled, and no instance is visible to the agent.", index)
    return gpus


def _is_mig_enabled(handle: Any) -> bool:
    try:
        current_mode, _pending_mode = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError:  # a card or driver without MIG; a lost card also fails the next query
        return False
    return bool(current_mode == pynvml.NVML_DEVICE_MIG_ENABLE)


def _list_mig_handles(card_handle: Any) -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card_handle)):
        try:
            handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card_handle, index))
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):  # unused, or another container's
            continue
    return handles


def _read_memory(handle: Any) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except UNSUPPORTED_QUERY_ERRORS:  # such as a card that shares the host's memory
        return None


def _expand_card(card: list[Gpu] | None) -> list[Gpu | None]:
    return [None] if card is None else [*card]


def _select_visible(cards: list[list[Gpu] | None], visible_devices: str) -> list[Gpu | None]:
    """Return the `cards` that `visible_devices` lists by index or UUID prefix, up to its first invalid entry."""
    selected: list[Gpu | None] = []
    for entry in map(str.strip, visible_devices.split(",")):
        matches = _match_entry(cards, entry)
        if matches is None or any(gpu and gpu in selected for gpu in matches):
            break
        selected += matches
    return selected


def _match_entry(cards: list[list[Gpu] | None], entry: str) -> list[Gpu | None] | None:
    """Return the devices that `entry` selects (all instances of a MIG card), or None if it is unknown or ambiguous."""
    if entry.isdecimal():
        return _expand_card(cards[int(entry)]) if int(entry) < len(cards) else None
    if entry.startswith("GPU-"):
        candidates = [card for card in cards if card and card[0].card_uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        candidates = [[gpu] for card in cards for gpu in card or () if gpu.is_mig and _matches_mig_name(gpu, entry)]
    else:
        return None
    if not candidates and None in cards:  # the UUID of a lost card cannot be read
        return [None]
    return _expand_card(candidates[0]) if len(candidates) == 1 else None


def _matches_mig_name(gpu: Gpu, entry: str) -> bool:
    """Return whether `entry`, as MIG-UUID or MIG-GPU-UUID/GPU_INSTANCE/COMPUTE_INSTANCE, identifies `gpu`."""
    if not entry.startswith(f"MIG-{gpu.card_uuid}/"):
        return gpu.uuid.startswith(entry)
    instance_ids = pynvml.nvmlDeviceGetGpuInstanceId(gpu.handle), pynvml.nvmlDeviceGetComputeInstanceId(gpu.handle)
    return entry.split("/")[1:] == list(map(str, instance_ids))
