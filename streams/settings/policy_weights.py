"""Reads and writes a learned policy's weights as a safetensors file."""

from pathlib import Path
from typing import cast, get_args

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from policies.errors import SettingsError
from policies.planner.learned.actions import POLICY_ACTION_NAMES
from policies.planner.learned.network import OutputHead, PolicyNetwork
from policies.planner.learned.observation import INPUTS

BUNDLED_POLICY_FILE = Path(__file__).with_name("policy.safetensors")
MAX_FILE_BYTES = 2**18  # bounds the inference time per scheduling round
FORMAT_METADATA = {"format": "lowtide-policy/1", "inputs": ",".join(INPUTS), "levers": ",".join(POLICY_ACTION_NAMES)}


def write_network(network: PolicyNetwork, path: Path, training: str) -> None:
    """Write `network` to `path` atomically. `training` describes the training run, and is stored as metadata."""
    arrays = {"usual": network.input_means}
    for index, (weights, biases) in enumerate(network.layers):
        arrays |= {f"{index}.weight": weights, f"{index}.bias": biases}
    tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
    temporary_path = path.with_name(f"{path.name}.part")
    temporary_path.write_bytes(save(tensors, FORMAT_METADATA | {"head": network.head, "training": training}))
    temporary_path.replace(path)


def read_network(path: Path | str | None = None) -> PolicyNetwork:
    """Return the network stored at `path`, by default the bundled one. Raises SettingsError."""
    path = Path(path or BUNDLED_POLICY_FILE)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if not FORMAT_METADATA.items() <= metadata.items() or metadata.get("head") not in get_args(OutputHead):
                raise ValueError("it is not a policy of this version of Lowtide")
            arrays = {name: file.get_tensor(name).astype(np.float64) for name in list(file.keys())}
        layers = tuple((arrays[f"{index}.weight"], arrays[f"{index}.bias"]) for index in range(len(arrays) // 2))
        return PolicyNetwork(layers, cast(OutputHead, metadata["head"]), arrays["usual"])
    except KeyError as error:
        cause = f"it lacks the tensor {error}"
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise SettingsError(f"The learned policy {path} cannot be used: {cause}. Make one with `lowtide learn`.")
