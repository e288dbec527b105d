"""The routes that we serve."""
