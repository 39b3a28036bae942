"""What a sparse tensor holds."""

import torch
from torch import Tensor

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def stored_elements(tensor: Tensor) -> int:
    if tensor.layout in _COMPRESSED:
        return tensor.detach().values().numel()
    # `values()` refuses a tensor whose indices may repeat.
    return (tensor._values() if tensor.is_sparse else tensor).numel()
