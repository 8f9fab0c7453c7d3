"""A model: finding and loading it, its architecture, its precision, and its checks."""
