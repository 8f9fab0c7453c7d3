"""Probes: reading a label from a site."""
