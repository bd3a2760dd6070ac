import json

import numpy as np
import pytest

from policies.planner.learned.actions import MIN_SAVING, POLICY_ACTIONS
from streams.formats.event_files import read_events
from streams.learning.episodes import WorkloadHistory
from streams.learning.evaluation import PolicyScore, evaluate_policy, list_rejection_reasons
from streams.learning.reward import JobCosts, RewardWeights
from streams.settings.loading import load_settings
from streams.settings.policy_weights import read_network
from tests.streams.learning.histories import (
    HIGH_MIN_SAVING_SETTINGS,
    generate_congested_workload,
    generate_diurnal_workload,
)
from tests.streams.offline.simulation.event_files import invoke_cli, invoke_cli_json, write_event_file

pytest.importorskip("stable_baselines3", reason="needs the learn extra")

from gymnasium.utils.env_checker import check_env

from streams.learning.environment import FleetEnv
from streams.learning.training import PolicyTrainer


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("learning")
    (directory / "strict.toml").write_text(HIGH_MIN_SAVING_SETTINGS)
    write_event_file(directory / "nights.jsonl", generate_diurnal_workload(12, 10))
    write_event_file(directory / "queue.jsonl", generate_congested_workload(120))
    return directory


@pytest.fixture(scope="module")
def diurnal_episode(data_directory):
    return WorkloadHistory(
        read_events(data_directory / "nights.jsonl"), load_settings(data_directory / "strict.toml")
    ).build_episode(0, 20)


@pytest.fixture(scope="module")
def congested_episode(data_directory):
    return WorkloadHistory(read_events(data_directory / "queue.jsonl"), load_settings()).build_episode(0, 60)


def collect_points(episode, actions) -> list[float]:
    env, step_points, terminated = FleetEnv([episode], RewardWeights(wait=0)), [], False
    env.reset(seed=0)
    while not terminated:
        _, _, terminated, _, info = env.step(actions)
        step_points.append(info["points"])
    return step_points


@pytest.mark.parametrize("discrete", [False, True])
def test_environment_conforms_to_the_gymnasium_api(congested_episode, discrete):
    check_env(FleetEnv([congested_episode], RewardWeights(), discrete), skip_render_check=True)


def test_zero_action_has_zero_reward(diurnal_episode, congested_episode):
    assert {
        *collect_points(diurnal_episode, np.zeros(len(POLICY_ACTIONS))),
        *collect_points(congested_episode, np.zeros(len(POLICY_ACTIONS))),
    } == {0}


def test_twenty_percent_carbon_saving_scores_twenty_points(diurnal_episode):
    assert sum(
        collect_points(diurnal_episode, -np.eye(len(POLICY_ACTIONS))[POLICY_ACTIONS.index(MIN_SAVING)])
    ) == pytest.approx(20)


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({}, None),
        ({"points": -1}, "it scores no better"),
        ({"standard_error": 4}, "its gain may be chance"),
        ({"totals": JobCosts(late=1)}, "more jobs are late"),
        ({"totals": JobCosts(unfinished=1)}, "fewer jobs finish"),
        ({"max_wait_hours": 12}, "the longest wait grows by over 10%"),
    ],
)
def test_acceptance_requires_a_significant_gain_and_no_regression(changes, expected_reason):
    baseline = PolicyScore(0, 0, JobCosts(), 1, 10)
    learned = baseline._replace(points=5, standard_error=1)._replace(**changes)
    assert list_rejection_reasons(learned, baseline) == ([expected_reason] if expected_reason else [])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "td3"])
def test_exported_network_matches_the_trained_model(diurnal_episode, algorithm):
    trainer = PolicyTrainer([diurnal_episode], RewardWeights(), algorithm, 0)
    assert evaluate_policy(trainer.export_network(), [diurnal_episode], RewardWeights()).points == 0
    trainer.train_policy(300)
    observations = np.array(diurnal_episode.baseline.observations)
    trained, _ = trainer._model.predict(observations.astype(np.float32), deterministic=True)
    actions = [trainer._env.decode_action(action) for action in trained]
    assert np.any(trainer.export_network().layers[-1][0])
    assert trainer.export_network().compute_actions(observations) == pytest.approx(np.array(actions), abs=1e-5)


@pytest.mark.slow
def test_ppo_learns_to_lower_min_saving(diurnal_episode):
    trainer = PolicyTrainer([diurnal_episode], RewardWeights(), "ppo", 0)
    trainer.train_policy(768)
    assert (
        trainer.export_network()
        .compute_actions(np.array(diurnal_episode.baseline.observations))[:, POLICY_ACTIONS.index(MIN_SAVING)]
        .mean()
        < -0.03
    )


@pytest.mark.slow
def test_imitation_corrects_a_bad_setting_and_simulate_confirms_it(data_directory, tmp_path):
    events, out, config = (
        data_directory / "nights.jsonl",
        tmp_path / "p.safetensors",
        ("--config", data_directory / "strict.toml"),
    )
    learned = invoke_cli_json("learn", events, "--out", out, "--from-nothing", "--steps", 0, *config)
    assert (learned["objections"], learned["written"]) == ([], str(out))
    both = invoke_cli_json(
        "simulate", events, "--policy", "learned", "--policy", "lowtide", "--set", f"policy_file={out}", *config
    )
    assert both["learned"]["carbon_kg"] < 0.9 * both["lowtide"]["carbon_kg"]


@pytest.mark.slow
def test_fine_tuning_starts_from_the_shipped_policy_and_is_deterministic(data_directory, tmp_path):
    versions = []
    for steps in (0, 1, 1):
        invoke_cli_json("learn", data_directory / "queue.jsonl", "--out", tmp_path / "p", "--steps", steps, "--keep")
        versions.append(read_network(tmp_path / "p"))
    assert np.array_equal(versions[0].layers[0][0], read_network().layers[0][0])
    assert versions[0].version != versions[1].version == versions[2].version


@pytest.mark.slow
def test_rejected_policy_is_not_written(tmp_path):
    idle = [
        event | {"cpu": 1000} if event["type"] == "node.up" else event for event in generate_congested_workload(100)
    ]
    result = invoke_cli(
        "learn", write_event_file(tmp_path / "e.jsonl", idle), "--out", tmp_path / "p", "--steps", 0, "--json"
    )
    assert (result.exit_code, json.loads(result.stdout)["objections"]) == (3, ["it scores no better"])
    assert not (tmp_path / "p").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pool", "other"], "Pool other has 0"),
        (["--price", "carbon=1"], "[objective] weighs carbon"),
        (["--price", "wait=nan"], "takes a number"),
        (["--out", "missing/p"], "there is no directory"),
    ],
)
def test_invalid_options_are_rejected(data_directory, flags, message):
    result = invoke_cli("learn", data_directory / "queue.jsonl", *flags)
    assert result.exit_code
    assert message in result.output
