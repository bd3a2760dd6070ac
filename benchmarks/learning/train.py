"""Trains the shipped policy, and replicates with other seeds."""

import time
from argparse import Namespace
from bisect import bisect_left

from benchmarks.learning.data import CARBON_ONLY, build_scenario, subsample_events
from policies.contract.values import DAY
from policies.settings.policy import PolicySettings
from streams.learning.episodes import Episode, WorkloadHistory
from streams.learning.imitation import build_demonstrations
from streams.learning.reward import RewardWeights
from streams.learning.training import PolicyTrainer
from streams.settings.policy_weights import write_network

# A grid week and a week of jobs. The tests use the grid of 2023, and the jobs from 2017-11-06 to 2017-12-03.
WEEKS = {"2022-01-10": "2017-10-30", "2022-04-04": "2017-12-04", "2022-07-04": "2017-10-27", "2022-10-03": "2017-09-25"}


def build_training_episodes(args: Namespace) -> list[Episode]:
    backfill = WorkloadHistory(build_scenario(args.shared, "backfill"), PolicySettings())
    episodes = backfill.split_episodes(0, len(backfill.arrivals) // 2)
    for start, jobs in WEEKS.items():
        history = WorkloadHistory(
            subsample_events(build_scenario(args.shared, "carbon", "--start", start, "--jobs-from", jobs)), CARBON_ONLY
        )
        episodes += history.split_episodes(0, bisect_left(history.arrivals, history.arrivals[0] + 6.5 * DAY))
    return episodes


def train_policies(args: Namespace) -> None:
    training = build_training_episodes(args)
    demonstrations = build_demonstrations(training, RewardWeights())
    summary = f"{len(training)} episodes of {sum(episode.time_split.jobs for episode in training):,} jobs"
    print(f"{summary}, {sum(len(episode.observations) for episode in demonstrations):,} periods", flush=True)
    for seed in range(args.seeds):
        start_cpu_seconds, trainer = time.process_time(), PolicyTrainer(training, RewardWeights(), "ppo", seed)
        trainer.clone_behavior(demonstrations)
        write_network(
            trainer.export_network(), args.policies / f"imitated-{seed}.safetensors", f"{summary}, seed {seed}"
        )
        trainer.train_policy(args.steps)
        description = f"{summary}, seed {seed}, {trainer.steps:,} steps of PPO"
        write_network(trainer.export_network(), args.policies / f"ppo-{seed}.safetensors", description)
        print(f"{description}, in {time.process_time() - start_cpu_seconds:.0f} s", flush=True)
