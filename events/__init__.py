"""What engines say: KV cache events, from the wire to an ordered stream."""
