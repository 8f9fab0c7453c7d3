"""A store's files on a local disk."""
