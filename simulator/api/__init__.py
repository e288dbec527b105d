"""The routes of both engine kinds."""
