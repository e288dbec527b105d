"""Histograms, spans and the log of failures."""
