"""Measuring a workload: the load generator, the figures and their reports."""
