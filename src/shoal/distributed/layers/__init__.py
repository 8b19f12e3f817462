"""The layer split: each card holds a run of layers, a stage, and one process drives them all."""
