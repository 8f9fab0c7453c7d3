"""What stands beside a probe's score: its interval, its p-value, its control and its baselines."""
