"""Sparse autoencoders and transcoders, applied to a stored site."""
