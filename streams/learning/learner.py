"""`lowtide learn`: trains on the earlier jobs of a history, and evaluates on the later ones."""

from collections.abc import Callable
from typing import NamedTuple

from policies.errors import LowtideError
from policies.planner.learned.network import PolicyNetwork
from streams.learning.episodes import WorkloadHistory
from streams.learning.evaluation import PolicyScore, evaluate_policy, list_rejection_reasons
from streams.learning.imitation import build_demonstrations
from streams.learning.reward import RewardWeights
from streams.learning.training import ROLLOUT_STEPS, Algorithm, PolicyTrainer

MIN_JOBS = 100
HOLDOUT_SHARE = 0.25
DEFAULT_EPOCHS = 10

ProgressCallback = Callable[[str, int, int], None]


class LearningResult(NamedTuple):
    network: PolicyNetwork
    trained_on: int  # jobs
    judged_on: int
    steps: int
    scores: dict[str, PolicyScore]
    objections: list[str]


def learn_policy(
    history: WorkloadHistory,
    initial_network: PolicyNetwork | None,
    algorithm: Algorithm,
    steps: int | None,
    reward_weights: RewardWeights,
    seed: int,
    progress: ProgressCallback,
) -> LearningResult:
    """Train a policy on `history` and evaluate it.

    If `initial_network` is None, start by imitating the oracle solver.
    """
    times = history.arrivals
    # Jobs with the same arrival time are on the same side of the split.
    split = times.index(times[int(len(times) * (1 - HOLDOUT_SHARE))]) if times else 0
    if len(times) < MIN_JOBS or split < MIN_JOBS // 2:
        raise LowtideError(
            f"Learning needs {MIN_JOBS} jobs that arrive over some time. Pool {history.pool} has {len(times)}, of "
            f"which {split} come before those that are held out. Give a longer history, or another --pool."
        )
    training, holdout = history.split_episodes(0, split), [history.build_episode(split, len(times))]
    for completed, episode in enumerate(episodes := training + holdout):
        progress("Running the heuristic policy", completed, len(episodes))
        if not episode.baseline.costs and episode in training:
            training.remove(episode)
    if not (training and holdout[0].baseline.costs):
        raise LowtideError("Too few jobs finish to learn from. Check with `lowtide simulate` that they fit the nodes.")
    trainer = PolicyTrainer(training, reward_weights, algorithm, seed)
    if initial_network:
        trainer.load_weights(initial_network)
    else:
        progress("Imitating the exact solver", 0, 1)
        trainer.clone_behavior(build_demonstrations(training, reward_weights))
    pretrained = trainer.export_network()
    total = (
        max(DEFAULT_EPOCHS * sum(len(episode.baseline.times) for episode in training), ROLLOUT_STEPS)
        if steps is None
        else steps
    )
    if total:
        trainer.train_policy(total, lambda completed: progress(f"Training with {algorithm.upper()}", completed, total))
    progress("Evaluating on the holdout jobs", 0, 1)
    networks = {
        "hand-built": None,
        "start" if initial_network else "imitation": pretrained,
        "learned": (learned := trainer.export_network()),
    }
    scores = {name: evaluate_policy(network, holdout, reward_weights) for name, network in networks.items()}
    rejection_reasons = list_rejection_reasons(scores["learned"], scores["hand-built"])
    return LearningResult(learned, split, len(times) - split, trainer.steps, scores, rejection_reasons)
