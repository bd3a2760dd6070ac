"""Trains policies and measures them: python -m benchmarks.learning PART... --policies DIRECTORY."""

import argparse
from pathlib import Path

from benchmarks.learning.targets import benchmark_adaptation, benchmark_backfill, benchmark_carbon, benchmark_speed
from benchmarks.learning.train import train_policies
from streams.offline.simulation.run import reduce_gc_frequency

parts = {
    "train": train_policies,
    "carbon": benchmark_carbon,
    "backfill": benchmark_backfill,
    "adapt": benchmark_adaptation,
    "speed": benchmark_speed,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="+", choices=parts)
parser.add_argument("--policies", type=Path, default=Path("policies-trained"), help="`train` writes here")
parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the directory of traces and scenarios")
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--steps", type=int, default=5_120, help="of PPO, for `train`")
args = parser.parse_args()
if "train" in args.parts:
    args.policies.mkdir(parents=True, exist_ok=True)
with reduce_gc_frequency():
    for name in args.parts:
        parts[name](args)
