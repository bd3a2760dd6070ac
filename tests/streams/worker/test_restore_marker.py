import shutil
from pathlib import Path

from streams.worker.restore import RestoreMarker
from tests.live import wait_until


def test_only_a_copy_of_the_data_directory_counts_as_restored(tmp_path: Path) -> None:
    (original := tmp_path / "original").mkdir()
    assert not RestoreMarker(original).is_copied()
    RestoreMarker(original).renew_token()
    moved = original.rename(tmp_path / "moved")
    assert not RestoreMarker(moved).is_copied()
    # File times advance in ticks of a few milliseconds, so a copy made at once may share the original's.
    copy = tmp_path / "copy"
    wait_until(lambda: RestoreMarker(shutil.copytree(moved, copy, dirs_exist_ok=True)).is_copied(), 5)
    RestoreMarker(copy).renew_token()
    assert not RestoreMarker(copy).is_copied()
