"""Load history from Prometheus or InfluxDB."""
