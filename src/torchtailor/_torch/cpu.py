"""What torch's CPU kernels consult when they choose an algorithm or a layout."""

import functools

import torch
from torch._prims_common import suggest_memory_format

__all__ = ["onednn_supports", "second_level_cache", "suggest_memory_format"]


@functools.cache
def _has_instructions_for(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.float32


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN is built in, switched on, and able to compute in `dtype` on this processor."""
    return (
        torch.backends.mkldnn.is_available()
        and torch._C._get_mkldnn_enabled()
        and _has_instructions_for(dtype)
    )


def second_level_cache() -> int:
    """Bytes for each core, or 0 where this release of torch does not say."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return 0
    return int(torch.cpu.get_capabilities().get("l2_cache_size", 0))
