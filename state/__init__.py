"""What we know: which blocks each rank holds, and which of them are in use."""
