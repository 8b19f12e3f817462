"""Synthetic checkpoints, and measurements of the engine."""
