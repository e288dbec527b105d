"""Chooses ranks for a request and books its load."""
