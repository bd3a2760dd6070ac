from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.drills.auditor import audit_decisions
from tests.drills.deployment import DrillDeployment
from tests.drills.drills import BROKER_COUNTS, DRILLS, run_drill


@pytest.fixture(scope="module")
def deployment(tmp_path_factory: pytest.TempPathFactory) -> Iterator[DrillDeployment]:
    with DrillDeployment(tmp_path_factory.mktemp("drills"), seed=0) as deployment:
        yield deployment


@pytest.mark.slow
@pytest.mark.parametrize("name", BROKER_COUNTS)
def test_no_job_is_lost_or_duplicated_on_a_cluster(name: str, tmp_path: Path) -> None:
    with DrillDeployment(tmp_path, seed=0, broker_count=BROKER_COUNTS[name]) as deployment:
        assert run_drill(name, deployment) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DRILLS if name not in BROKER_COUNTS])
def test_no_job_is_lost_or_duplicated(name: str, deployment: DrillDeployment) -> None:
    assert run_drill(name, deployment) == []


def test_auditor_detects_each_violation_type() -> None:
    def build_placement(sequence: int, job: str) -> dict[str, object]:
        slots = [{"node": "n", "gpus": []}]
        return {"type": "place", "id": f"p-{sequence}", "pool": "p", "job": job, "cpu": 1, "gpu": 0, "slots": slots}

    def describe_violations(
        jobs: str, uncommitted: list[dict[str, object]], committed: list[dict[str, object]] | None = None
    ) -> str:
        return " ".join(
            audit_decisions(
                {"n": {"cpu": 1}}, {job: {} for job in jobs}, set(jobs), uncommitted, committed or uncommitted
            )
        )

    first = build_placement(1, "a")
    assert describe_violations("a", [first, first], [first]) == ""
    assert "b has []" in describe_violations("ab", [first])
    assert "a has ['place', 'place']" in describe_violations("a", [first, build_placement(2, "a")])
    assert "overcommits cpu" in describe_violations("ab", [first, build_placement(2, "b")])
    assert "two different decisions" in describe_violations("ab", [first, build_placement(1, "b")])
    assert "only committed" in describe_violations("a", [first], [first, first])
