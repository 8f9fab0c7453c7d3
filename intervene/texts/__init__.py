"""Text that no run holds: steered as it is generated, or scored by a probe."""
