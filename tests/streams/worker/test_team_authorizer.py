import pytest

from policies.contract.parse import parse_event
from policies.errors import InvalidEventError
from streams.settings.kafka import KafkaSettings, TeamSettings
from streams.worker.intake.teams import TeamAuthorizer

NOW = 1.8e9
KAFKA = KafkaSettings(teams={"ml": TeamSettings(), "ml-ops": TeamSettings(), "lab": TeamSettings(job_prefix="ml-a_1")})
SCHEDULE = {"type": "schedule.updated", "schedule": "ml-nightly", "cron": "@daily", "template": {"cpu": 1}}


def authorize_event(data):
    authorizer = TeamAuthorizer("ml", KAFKA)
    return authorizer.authorize_event(parse_event(authorizer.apply_defaults(data), NOW), NOW)


def test_schedules_and_bulk_events_are_confined_to_the_queue_of_the_team():
    cancel = {"type": "jobs.cancelled", "match": {"pattern": "*"}, "within_queue": "other"}
    events = [SCHEDULE, {"type": "schedule.deleted", "schedule": "other"}, cancel]
    assert [authorize_event(event).within_queue for event in events] == ["ml"] * 3
    assert authorize_event(SCHEDULE).template["queue"] == "ml"


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (SCHEDULE | {"schedule": "nightly"}, "must begin with `ml-`"),
        (SCHEDULE | {"schedule": "ml-ops"}, "another team's `job_prefix`"),
        (SCHEDULE | {"template": {"cpu": 1, "queue": "other"}}, "may use the queue ml"),
        (SCHEDULE | {"template": {"cpu": 1, "tier": "gold"}}, "not gold"),
        ({"type": "jobs.updated", "pool": "other", "match": {"user": "ana"}, "priority": 1}, "may use the pool"),
        ({"type": "job.submitted", "job": "ml-a", "cpu": 1, "array": {"count": 2}}, "another team's `job_prefix`"),
    ],
)
def test_an_event_outside_the_rights_of_the_team_is_refused(event, message):
    with pytest.raises(InvalidEventError, match=message):
        authorize_event(event)
