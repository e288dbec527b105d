"""The parts with which `pipeline/resumer.py` continues a stream on another worker."""
