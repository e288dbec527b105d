"""Probes, stall detection and canaries: which workers can be trusted."""
