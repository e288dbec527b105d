"""The state of each rank (its cached blocks, its load and its cache ages), and the stores that keep it."""
