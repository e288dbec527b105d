"""Engines that behave like vLLM and SGLang on the wire, without a model."""
