import pkgutil

from streams.cli import commands
from streams.cli.main import COMMAND_GROUPS
from tests.streams.offline.simulation.event_files import invoke_cli


def test_every_command_module_is_in_exactly_one_help_group() -> None:
    expected = sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__))
    assert sorted(name for names in COMMAND_GROUPS.values() for name in names) == expected


def test_help_lists_commands_under_their_group_titles() -> None:
    sections = [section.splitlines() for section in invoke_cli("--help").stdout.split("\n\n")[-len(COMMAND_GROUPS) :]]
    assert {title[:-1]: tuple(row.split()[0] for row in rows) for title, *rows in sections} == COMMAND_GROUPS
