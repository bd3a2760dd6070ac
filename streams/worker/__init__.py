"""The worker process: intake, the policy agents, the forecast agent and the connectors."""
