"""The engines' KV cache events, from the ZMQ socket to an ordered stream of typed events."""
