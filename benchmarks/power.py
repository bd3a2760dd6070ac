"""Simulates and independently audits the power scenario: `python -m benchmarks.power`.

By default it runs one window with the carbon objective, against `run-at-once` with no GPU power limits.
"""

import argparse

from benchmarks.carbon import add_window_arguments, compare_policies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_window_arguments(parser)
    parser.add_argument("--gpu-model", choices=("V100", "A40"), default="V100", help="whose profiles the jobs have")
    args = parser.parse_args()
    compare_policies(args, "power", "--gpu-model", args.gpu_model)


if __name__ == "__main__":
    main()
