from datetime import datetime, timedelta

import pytest

from lowtide import Client
from policies.contract.decisions import Defer, End, Place
from policies.contract.events import JobSubmitted
from policies.errors import InvalidEventError
from streams.client.job_fields import JobFields
from streams.http.client import NotFoundError
from tests.live import TIMEOUT_SECONDS, build_kafka_environment


@pytest.fixture
def create_client(shared_worker, monkeypatch):
    for name, value in build_kafka_environment(shared_worker.kafka).items():
        monkeypatch.setenv(name, value)
    return lambda pool: Client(url=shared_worker.url, pool=pool)


async def test_a_job_is_submitted_and_followed_to_its_end_even_inside_another_loop(create_client, shared_client):
    with create_client(shared_client.pool) as client:
        job = client.submit(cpu="500m", runtime=timedelta(hours=1), payload={"command": ["true"]})
        decisions = client.follow(job, timeout=TIMEOUT_SECONDS)
        assert isinstance(next(decisions), Defer)
        client.send({"type": "node.up", "node": "n", "cpu": 1, "memory": "1Gi"})
        place = next(decision for decision in decisions if isinstance(decision, Place))
        assert (place.slots[0].node, place.payload) == ("n", {"command": ["true"]})
        client.send({"type": "job.finished", "job": job})
        assert [type(decision) for decision in decisions] == [End]
        assert client.wait(job).outcome == "finished"


def test_query_results_are_typed(create_client, site):
    with create_client("site") as client:
        assert len(client.forecast("site-node").metrics["cpu"].p90) == 15
        assert client.explain("held").plan.options[0].label == "chosen"
        assert client.preview(runtime="1h", deadline=timedelta(hours=20), home="site-region").would == "defer"
        with pytest.raises(NotFoundError):
            client.forecast("absent")
        with pytest.raises(TimeoutError):
            client.wait("held", timeout=0.1)


@pytest.mark.parametrize(
    ("fields", "cause"), [({"gpus": 1}, "`gpu`"), ({"deadline": datetime.fromisoformat("2030-01-01")}, "offset")]
)
def test_an_invalid_job_is_refused_before_it_is_sent(create_client, fields, cause):
    with create_client("unused") as client, pytest.raises(InvalidEventError, match=cause):
        client.submit(**fields)


def test_job_fields_match_the_submit_event():
    assert set(JobFields.__annotations__) == set(JobSubmitted.__struct_fields__) - {"time", "pool", "within_queue"}
