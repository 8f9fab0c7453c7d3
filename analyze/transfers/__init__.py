"""Probes that are trained on one set and tested on another."""
