"""Workers, ranks and model pools, as plain data."""
