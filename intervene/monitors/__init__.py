"""A saved probe, applied to every token of new text."""
