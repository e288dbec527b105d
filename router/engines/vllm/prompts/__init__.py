"""How vLLM builds the prompt of a request."""
