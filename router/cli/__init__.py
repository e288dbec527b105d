"""The kvrouter command."""
