"""Federated training of the load model. Requires the `federate` extra."""

import os

# Flower reads these variables on import, so they are set before any submodule loads. They disable its telemetry.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_TRACING_ENABLED="0")
