"""Checkpoints on disk: their format, the folder that holds them, and exports."""
