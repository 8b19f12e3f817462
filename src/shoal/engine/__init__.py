"""The one decode loop, and what starts it."""
