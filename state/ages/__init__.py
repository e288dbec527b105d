"""Cache ages: when blocks are hit and evicted, and what a larger tier would have kept."""
