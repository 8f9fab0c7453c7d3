"""The arithmetic of each kind of probe."""
