"""vLLM's own Mooncake connector. It asks for the current accelerator's index, and a CPU has none."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnector

__all__ = ["MooncakeConnector"]

torch.accelerator.current_device_index = lambda: 0
