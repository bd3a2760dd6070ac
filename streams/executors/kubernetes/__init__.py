"""The executor for a Kubernetes cluster."""
