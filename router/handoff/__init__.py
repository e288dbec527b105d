"""The ways to get one request through its ranks: one file for each prefill/decode protocol."""
