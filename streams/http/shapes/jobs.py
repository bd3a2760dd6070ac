"""Response types of jobs, their explanations, and queues."""

from policies.queries.read_models.jobs import *  # noqa: F403
