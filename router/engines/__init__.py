"""All that differs between vLLM and SGLang, and between their releases."""
