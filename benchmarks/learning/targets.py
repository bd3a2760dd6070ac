"""Compares trained policies with the heuristic policy on held-out weeks and traces."""

import statistics
import time
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from benchmarks.carbon import WINDOWS
from benchmarks.learning.data import CARBON_ONLY, build_scenario, load_metacentrum
from benchmarks.seeds import compute_half_width
from policies.contract.values import DAY
from policies.evaluation.oracle.lower_bound import compute_lower_bound
from policies.planner.learned.network import PolicyNetwork
from policies.settings.policy import PolicySettings
from streams.learning.episodes import Episode, EpisodeRollout, WorkloadHistory
from streams.learning.evaluation import PolicyScore, evaluate_policy
from streams.learning.imitation import build_demonstrations
from streams.learning.reward import RewardWeights
from streams.learning.training import Algorithm, PolicyTrainer
from streams.settings.policy_weights import read_network

SMALL_JOB_COUNT, LARGE_JOB_COUNT, TEST_JOB_COUNT = 500, 7_500, 2_500


def format_interval(values: Sequence[float], digits: int = 1) -> str:
    spread = f" ± {compute_half_width(values):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}"


def load_trained_networks(args: Namespace) -> list[PolicyNetwork]:
    return [read_network(args.policies / f"ppo-{seed}.safetensors") for seed in range(args.seeds)]


def load_imitation_network(args: Namespace) -> PolicyNetwork:
    return read_network(args.policies / "imitated-0.safetensors")


def benchmark_carbon(args: Namespace) -> None:
    """Compare the policies with the oracle on week N of grid window N, for each of `WINDOWS`."""
    networks, lower_bound, totals = [None, load_imitation_network(args), *load_trained_networks(args)], 0.0, []
    for week, window in enumerate(WINDOWS):
        history = WorkloadHistory(build_scenario(args.shared, "carbon", "--start", window), CARBON_ONLY)
        start = history.file.events[0].time + 7 * DAY * week
        episode = history.build_episode(
            *(bisect_left(history.arrivals, boundary) for boundary in (start, start + 7 * DAY))
        )
        totals.append([evaluate_policy(network, [episode], RewardWeights()).totals for network in networks])
        bound = compute_lower_bound(history.file.events, history.settings, episode.baseline.outcomes, "carbon")
        lower_bound += bound.minimum
        print(
            f"{window}: limit {bound.minimum:,.0f} kg;", *(f"{result.carbon:,.0f}" for result in totals[-1]), flush=True
        )
    kg, _, deferral, _, _, late, _ = np.sum(totals, axis=0).T
    print(f"Limit {lower_bound:,.0f} kg")
    for name, rows in (("heuristic", [0]), ("imitation alone", [1]), ("then PPO", list(range(2, len(networks))))):
        gap_closed = format_interval(100 * (kg[0] - kg[rows]) / (kg[0] - lower_bound))
        waits = format_interval(100 * (deferral[rows] / deferral[0] - 1))
        print(
            f"{name}: {format_interval(kg[rows], 0)} kg, closes {gap_closed}%, "
            f"{format_interval(late[rows])} late, waits {waits}%"
        )
    print("By seed: kg", kg[2:].round(), "late", late[2:])


def benchmark_backfill(args: Namespace) -> None:
    """Compare the policies on the second half of the KTH log and on held-out MetaCentrum jobs."""
    kth = WorkloadHistory(build_scenario(args.shared, "backfill"), PolicySettings())
    metacentrum = load_metacentrum(args.shared)
    test_episodes = {
        "KTH": kth.build_episode(len(kth.arrivals) // 2, len(kth.arrivals)),
        "MetaCentrum": _build_test_episode(metacentrum),
    }
    for name, episode in test_episodes.items():
        for label, networks in (
            ("heuristic", [None]),
            ("imitation", [load_imitation_network(args)]),
            ("then PPO", load_trained_networks(args)),
        ):
            _print_scores(
                f"{name}, {label}", [evaluate_policy(network, [episode], RewardWeights()) for network in networks]
            )


def benchmark_adaptation(args: Namespace) -> None:
    """Compare fine-tuning with training from scratch, on a trace outside the shipped policy's training data."""
    history = load_metacentrum(args.shared)
    test_episode, shipped = _build_test_episode(history), read_network(args.policies / "ppo-0.safetensors")
    _print_scores("heuristic", [evaluate_policy(None, [test_episode], RewardWeights())])
    _print_scores("shipped", [evaluate_policy(shipped, [test_episode], RewardWeights())])
    runs: list[tuple[int, PolicyNetwork | None, Algorithm, int]] = [
        (SMALL_JOB_COUNT, shipped, "ppo", 512),
        (SMALL_JOB_COUNT, None, "ppo", 512),
    ]
    runs += [(LARGE_JOB_COUNT, None, algorithm, 1024) for algorithm in ("ppo", "dqn", "td3")]
    for jobs, start, algorithm, steps in runs:
        episodes, scores = history.split_episodes(LARGE_JOB_COUNT - jobs, LARGE_JOB_COUNT), []
        demonstrations = build_demonstrations(episodes, RewardWeights())
        for seed in range(args.seeds):
            trainer = PolicyTrainer(episodes, RewardWeights(), algorithm, seed)
            trainer.load_weights(start) if start else trainer.clone_behavior(demonstrations)
            trainer.train_policy(steps)
            scores.append(evaluate_policy(trainer.export_network(), [test_episode], RewardWeights()))
        _print_scores(f"{algorithm} {'from the shipped policy' if start else 'from scratch'}, {jobs} jobs", scores)


def benchmark_speed(args: Namespace) -> None:
    """Measure the policy's inference latency. Inference runs in one round per period."""
    history = WorkloadHistory(build_scenario(args.shared, "carbon"), CARBON_ONLY)
    rollout, durations_ms = EpisodeRollout(history.build_episode(0, 3_000), read_network()), []
    decide = rollout.planner._run_inference

    def time_decision(now: float) -> None:
        start_time = time.perf_counter()
        decide(now)
        durations_ms.append(1000 * (time.perf_counter() - start_time))

    rollout.planner._run_inference = time_decision
    while len(durations_ms) < 50:
        rollout.advance_period()
    print(
        f"Observation, inference and reason: median {statistics.median(durations_ms):.2f} ms, "
        f"longest {max(durations_ms):.2f} ms"
    )


def _build_test_episode(history: WorkloadHistory) -> Episode:
    return history.build_episode(LARGE_JOB_COUNT, LARGE_JOB_COUNT + TEST_JOB_COUNT)


def _print_scores(label: str, scores: Sequence[PolicyScore]) -> None:
    slowdowns = [result.slowdown for result in scores]
    print(
        f"{label}: slowdown {format_interval(slowdowns)}, "
        f"longest wait {format_interval([result.max_wait_hours for result in scores])} h, "
        f"points {format_interval([result.points for result in scores], 2)}",
        flush=True,
    )
