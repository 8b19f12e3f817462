"""The models' maths, and the reading of their weights."""
