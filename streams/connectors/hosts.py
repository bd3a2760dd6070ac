"""Maps the host names of monitoring systems to node names."""

import re
from collections.abc import Mapping
from functools import lru_cache

from policies.errors import InvalidEventError
from streams.settings.connectors import ConnectorSettings

_HOST_WITH_PORT = re.compile(r"\[(.+)](?::\d+)?|([^:]+):\d+")
_VALID_HOST_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,512}")


class HostResolver:
    def __init__(self, settings: ConnectorSettings) -> None:
        self.labels = settings.host_labels
        self._nodes_by_host = settings.hosts
        self._pattern = re.compile(settings.host_pattern) if settings.host_pattern else None
        self.resolve_host = lru_cache(200_000)(self._resolve_host)

    def resolve_labels(self, labels: Mapping[str, str], hint: str = "") -> str:
        """Return the node named by the first host label in `labels`, or raise InvalidEventError with `hint`."""
        for label in self.labels:
            if host := labels.get(label):
                return self.resolve_host(host)
        expected_labels = ", ".join(f"`{label}`" for label in self.labels)
        raise InvalidEventError(
            f"no label identifies the host: {hint}set `connectors.host_labels`, which is now {expected_labels}"
        )

    def _resolve_host(self, name: str) -> str:
        if not _VALID_HOST_NAME.fullmatch(name):
            raise InvalidEventError("a host's name must have 1 to 512 characters, and no control characters")
        host = (match[1] or match[2]) if (match := _HOST_WITH_PORT.fullmatch(name)) else name
        if node := self._nodes_by_host.get(name) or self._nodes_by_host.get(host):
            return node
        match = self._pattern.search(host) if self._pattern else None
        return (match and match[1]) or host
