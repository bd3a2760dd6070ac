from pathlib import Path

import pytest
from click.testing import CliRunner

from policies.errors import SettingsError
from streams.cli.main import main
from streams.cli.settings_reference import render_settings_reference
from streams.settings.loading import load_settings


def write_settings_file(tmp_path, text):
    file = tmp_path / "lowtide.toml"
    file.write_text(text)
    return file


def test_flags_override_variables_and_variables_override_the_file(tmp_path, monkeypatch):
    file = write_settings_file(
        tmp_path, '[objective]\ncarbon = 2\ncost = 2\n[scheduling]\ngrace = "1m"\nhalf_life = "1m"'
    )
    for name, value in {"OBJECTIVE_COST": "3", "SCHEDULING_GRACE": "2m", "BROKER": "a:1", "PORT": "7000"}.items():
        monkeypatch.setenv(f"LOWTIDE_{name}", value)
    settings = load_settings(file, {"kafka.broker": "b:2", "worker.port": None})
    assert (settings.objective.carbon, settings.objective.cost) == (2, 3)
    assert (settings.scheduling.half_life, settings.scheduling.grace) == (60, 120)
    assert (settings.kafka.broker, settings.worker.port) == ("b:2", 7000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[objective]\ncarbn = 1", "did you mean `carbon`"),
        ("[queues.ml]\nlimt = {gpu = 1}", "did you mean `limit`"),
        ('[queues.ml]\nlimit = {memory = "1GB"}', "queues.ml.limit.memory"),
        ("[queues.ml]\nlimit = {gpu = 1}\nguarantee = {gpu = 2}", "more gpu than its limit"),
        ("[objective", "not valid TOML"),
    ],
)
def test_invalid_file_raises_an_error_with_its_cause(tmp_path, text, cause):
    with pytest.raises(SettingsError, match=cause):
        load_settings(write_settings_file(tmp_path, text))
    result = CliRunner().invoke(main, ["config", "check", str(tmp_path / "lowtide.toml")])
    assert (result.exit_code, cause in result.output) == (1, True)


def test_the_example_of_queues_in_the_docs_is_valid(tmp_path):
    example = (Path(__file__).parents[3] / "docs/scheduling.md").read_text().split("```toml")[1].split("```")[0]
    assert (
        "3 queues" in CliRunner().invoke(main, ["config", "check", str(write_settings_file(tmp_path, example))]).output
    )


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[3] / "docs/settings.md").read_text() == render_settings_reference(), "run: make docs"
