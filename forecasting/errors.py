"""The exception raised for invalid forecaster input."""


class ForecastError(Exception):
    """Invalid input or an invalid model file. The message states the cause and the fix."""
