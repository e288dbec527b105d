"""LMCache's own connector for vLLM, plus the one part that it has only for accelerators.

That part copies tokens between vLLM's paged cache and LMCache's chunks. Lookup, allocation, the
transfer and its notice are LMCache's.
"""

import torch
from lmcache.inprocess.v1 import gpu_connector
from lmcache.integration.vllm.lmcache_connector_v1 import LMCacheConnectorV1Dynamic
from vllm import _custom_ops
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

__all__ = ["LMCacheConnectorV1Dynamic"]


def block_layout(cache):
    """Where each number of [key or value, token, channel] lies in a block, which depends on the processor.

    vLLM's kernel writes a block of ascending numbers, and sorting the block finds them again.
    """
    _, heads, tokens, width = cache.shape
    block = torch.zeros(1, heads, 2 * tokens, width // 2, dtype=cache.dtype)
    ascending = (torch.arange(block.numel(), dtype=torch.int16) + 0x1000).view(cache.dtype)
    isa = _get_attn_isa(cache.dtype, tokens, width // 2)
    _custom_ops.cpu_attn_reshape_and_cache(
        *ascending.view(2, tokens, heads, -1), *block.chunk(2, dim=2), torch.arange(tokens), isa
    )
    return block.view(torch.int16).flatten().argsort().view(2, tokens, -1)


class CpuCopier:
    def batched_from_gpu(self, *chunks, **request):
        for stored, blocks, places in self._layers(*chunks, **request):
            stored.copy_(blocks[places])

    def batched_to_gpu(self, *chunks, **request):
        for stored, blocks, places in self._layers(*chunks, **request):
            blocks[places] = stored

    def _layers(self, chunks, starts, ends, *, kvcaches, slot_mapping, **_):
        layout = block_layout(kvcaches[0])
        block_size = layout.shape[1]
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            slots = slot_mapping[start:end]
            places = (slots // block_size)[None, :, None], layout[:, slots % block_size]
            for layer, cache in enumerate(kvcaches):
                yield chunk.tensor[:, layer], cache.view(len(cache), -1), places


gpu_connector.CreateGPUConnector = lambda *_, **__: CpuCopier()
