"""The partial embedding swap."""
