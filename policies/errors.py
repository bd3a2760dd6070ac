"""Errors caused by user input. Internal bugs raise AssertionError."""


class LowtideError(Exception):
    """The base of user-facing errors. The message states the cause and the fix."""


class InvalidEventError(LowtideError):
    """An event failed parsing or validation."""


class SettingsError(LowtideError):
    """Settings failed parsing or validation."""
