"""How SGLang builds the prompt of a request."""
