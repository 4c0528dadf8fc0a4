"""The order of a training step."""
