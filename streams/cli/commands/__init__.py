"""One module per command. Register each in `streams.cli.main.COMMAND_GROUPS`."""
