"""The HTTP surface of both engine kinds."""
