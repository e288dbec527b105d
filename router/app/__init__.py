"""Builds the parts of a router, starts and stops them, and runs uvicorn."""
