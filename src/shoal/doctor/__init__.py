"""Checks that this machine, its kernels and a model work, and a report of them."""
