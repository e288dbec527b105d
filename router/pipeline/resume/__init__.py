"""Continues a stream on another worker when its own fails, stalls or is drained. Start at resumer.py."""
