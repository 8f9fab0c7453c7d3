"""Giving an example another's value of a label, and scoring what the model then says."""
