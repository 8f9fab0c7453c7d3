"""Steering and ablation."""
