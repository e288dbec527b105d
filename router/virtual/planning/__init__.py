"""Finds the split of a number of workers that carries the most of a workload.

The `search` starts from a `guess` for each split, and narrows its capacity with one `trial` after another.
For a large fleet, a trial runs a part of it, on the share of the traffic that `thinning` picks.
"""
