"""Response types of schedules."""

from policies.queries.read_models.schedules import *  # noqa: F403
