"""The HTTP client with which we call engines."""
