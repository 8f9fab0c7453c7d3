"""Knocking out sets of heads or neurons."""
