"""Prints the figures of repeated runs."""

import statistics


def show(runs):
    """Print each figure of repeated runs: its median, then its lowest and highest."""
    for label in runs[0]:
        values = [run[label] for run in runs]
        spread = f"({min(values):.2f} to {max(values):.2f}, {len(values)} runs)"
        print(f"  {label:58} {statistics.median(values):8.2f}  {spread}", flush=True)


def spread(values, digits=2):
    """The median, then the lowest and highest."""
    low, middle, high = (
        f"{each:,.{digits}f}" for each in (min(values), statistics.median(values), max(values))
    )
    return f"{middle} ({low} to {high})"
