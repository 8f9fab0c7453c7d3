"""Directions, measured from contrast pairs."""
