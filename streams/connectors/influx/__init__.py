"""Writes metrics, forecasts, decisions and savings to InfluxDB."""
