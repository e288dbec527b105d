"""The ways in which KV passes from a prefill engine to a decode engine, one file each."""
