"""The client APIs: their bodies, stream events and usage."""
