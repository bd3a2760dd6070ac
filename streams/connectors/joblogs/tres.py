"""Parses Slurm's lists of trackable resources (TRES) and generic resources (GRES)."""

import re

from streams.formats.units import parse_unit

MIG_SLICES_PER_GPU = 7
MPS_PER_GPU = 100  # Slurm's documented configuration, in which gres/mps is a percentage

_AMOUNT = re.compile(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?)([KMGTP]?)", re.IGNORECASE)
_GRES = re.compile(r"(gpu|shard|mps)(:[^,()]+?)??(?:[:=](\d+))?(?:\([^)]*\))?(?=,|$)")
_MIG_PROFILE = re.compile(r"(\d)g\.\d+gb")


def parse_tres(text: str, column: str) -> dict[str, float]:
    """Return the amounts in `text`, such as `cpu=4,mem=8G`, with memory in bytes. Errors name `column`."""
    if text and "=" not in text:
        raise ValueError(f'{column} holds "{text[:40]}", not a list like cpu=4,mem=8G')
    pairs = (entry.strip().partition("=") for entry in text.lower().split(","))
    return {
        name: parse_quantity(amount, column, "M" if name == "mem" else "")
        for name, _, amount in pairs
        if name.partition(":")[0] in ("cpu", "mem", "node", "gres/gpu", "gres/shard", "gres/mps")
    }


def parse_gres(text: str, factor: float = 1) -> dict[str, float]:
    """Return the counts in the GRES list `text`, such as `gpu:v100:2`, times `factor`, by TRES name."""
    return {f"gres/{kind}{model}": float(count or 1) * factor for kind, model, count in _GRES.findall(text.lower())}


def parse_quantity(text: str, column: str, unit: str = "") -> float:
    """Return the number in `text`, scaled by its suffix or else by `unit`. Suffixes are powers of 1,024."""
    if not (match := _AMOUNT.fullmatch(text)):
        raise ValueError(f'{column} holds "{text[:40]}", which is not a number')
    prefix = (match[2] or unit).upper()
    return float(match[1]) * (parse_unit(f"{prefix}iB").scale if prefix else 1)


def sum_gres(resources: dict[str, float], kind: str) -> float:
    """Return the untyped count of GRES `kind` in `resources`, or else the sum of its typed counts."""
    return resources.get(f"gres/{kind}") or sum(
        amount for name, amount in resources.items() if name.startswith(f"gres/{kind}:")
    )


def count_gpus(resources: dict[str, float]) -> float:
    """Return the GPU count of `resources`, with MIG instances and MPS shares as fractions of a device."""
    instances = [(int(match[1]), amount) for name, amount in resources.items() if (match := _MIG_PROFILE.search(name))]
    device_count = sum_gres(resources, "gpu") - sum(count for _, count in instances)
    slice_count = sum(slices * count for slices, count in instances)
    return max(device_count, 0) + slice_count / MIG_SLICES_PER_GPU + sum_gres(resources, "mps") / MPS_PER_GPU
