"""What resuming a stream needs to know of each API: how to read its events, and how to write more."""
