"""The toy transformers, and their training."""
