"""Directions: measured from contrast pairs, read from files, and applied in a user's own code."""
