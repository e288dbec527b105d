"""HTTP from the clients."""
