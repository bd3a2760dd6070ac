"""Validation of constraints across the queue tree."""

from collections import defaultdict
from collections.abc import Mapping

from policies.settings.policy import QueueSettings, Quota


def is_within_queue(path: str, ancestor: str) -> bool:
    """Return whether the queue `path` is `ancestor` or one of its descendants."""
    return path == ancestor or path.startswith(ancestor + "/")


def check_queues(queues: Mapping[str, QueueSettings]) -> None:
    """Raise ValueError if a guarantee in `queues` exceeds a limit or its parent's guarantee."""
    children_by_parent = defaultdict[str, list[QueueSettings]](list)
    for path, queue in queues.items():
        children_by_parent[path.rpartition("/")[0]].append(queue)
    for path, queue in queues.items():
        children = children_by_parent[path]
        for resource in Quota.__struct_fields__:
            guarantee, limit = getattr(queue.guarantee, resource), getattr(queue.limit, resource)
            child_total = sum(getattr(child.guarantee, resource) or 0 for child in children)
            if limit is not None and max(guarantee or 0, child_total) > limit:
                raise ValueError(f"queue `{path}` is guaranteed more {resource} than its limit of {limit:g}")
            if guarantee is not None and child_total > guarantee:
                raise ValueError(
                    f"the queues below `{path}` are guaranteed {child_total:g} {resource}, but it has {guarantee:g}"
                )
