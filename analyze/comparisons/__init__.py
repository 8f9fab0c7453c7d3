"""Two runs of the same examples, side by side."""
