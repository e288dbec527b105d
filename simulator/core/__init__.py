"""The cache, scheduler and timing of one rank: synchronous, with no clock and no I/O."""
