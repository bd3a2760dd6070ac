"""Writes tuned values into a copy of the settings file, preserving its other keys and comments."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tomlkit

from streams.offline.tuning.space import SettingChanges
from streams.settings.loading import load_settings


def write_settings(source: Path | None, changes: SettingChanges, out: Path, overwrite: bool) -> None:
    """Atomically write `source` with `changes` to `out`. Raise FileExistsError if it exists, unless `overwrite`."""
    if out.exists() and not overwrite:
        raise FileExistsError(out)
    document = tomlkit.parse(source.read_text("utf-8-sig") if source else "")
    for key, value in changes.items():
        table_name, field_name = key.split(".")
        table: Any = document.setdefault(table_name, tomlkit.table())
        table[field_name] = value
    out = out.resolve()  # preserve a symlink
    with tempfile.TemporaryDirectory(dir=out.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, out.name)
        temporary_path.write_text(tomlkit.dumps(document), "utf-8")
        if source:
            shutil.copymode(source, temporary_path)  # it may hold passwords
        load_settings(temporary_path)
        os.replace(temporary_path, out)
