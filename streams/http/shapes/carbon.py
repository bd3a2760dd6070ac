"""Response types of savings and of the grid."""

from policies.queries.read_models.carbon import *  # noqa: F403
