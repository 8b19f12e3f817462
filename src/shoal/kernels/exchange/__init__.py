"""Sums over the ranks of a tensor split, with the residual stream and the norm that follow."""
