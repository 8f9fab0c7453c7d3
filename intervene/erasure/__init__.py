"""Erasing a label from a site, so that no linear probe reads it."""
