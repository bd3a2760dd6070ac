"""The load model registry, model serving and background fine-tuning."""
