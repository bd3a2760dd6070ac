"""Applies a changed settings file without a restart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from policies.errors import SettingsError
from streams.runtime.supervision import log
from streams.settings.loading import find_settings_file, load_settings
from streams.worker.context import WorkerContext

RESTART_REQUIRED_TABLES = ("kafka", "worker", "connectors", "slurm")


class SettingsWatcher:
    def __init__(self, file: Path | None, flags: Mapping[str, Any]) -> None:
        self._file, self._flags = file, flags
        self._applied_content = self._last_content = self._read_content()
        self.settings = load_settings(file, flags)

    def reload_if_changed(self, context: WorkerContext) -> None:
        """Update `context.settings` if the file changed. Two consecutive reads must match, to skip partial writes."""
        previous_content, self._last_content = self._last_content, self._read_content()
        if self._last_content != previous_content or self._last_content == self._applied_content:
            return
        self._applied_content = self._last_content
        try:
            if self._last_content is None:
                raise SettingsError("The settings file cannot be read.")
            loaded = load_settings(self._file, self._flags)
        except SettingsError as error:
            context.modes.leave_mode("settings")
            context.modes.enter_mode("settings", f"{error} The previous settings remain active.")
            return
        context.modes.leave_mode("settings")
        context.settings = structs.replace(
            loaded, **{name: getattr(context.settings, name) for name in RESTART_REQUIRED_TABLES}
        )
        log.info("Applied the changed settings file.")
        for name in RESTART_REQUIRED_TABLES:
            if getattr(loaded, name) != getattr(self.settings, name):
                log.warning("The changes to [%s] apply after a restart.", name)

    def _read_content(self) -> bytes | None:
        try:
            file = find_settings_file(self._file)
            return file.read_bytes() if file else None
        except OSError:
            return None
