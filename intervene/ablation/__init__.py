"""Knocking out sets of heads, MLPs or neurons, or all but a set."""
