"""Runs the legs of a request on its ranks, and moves the KV cache from prefill to decode."""
