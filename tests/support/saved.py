"""What autograd really keeps for backward. Uses nothing of torchtailor."""

import weakref

import torch

from support.allocator import storage_bytes


class _Kept:
    def __init__(self, tensor):
        self.tensor = tensor.detach()


def really_saved(module, args, kwargs=None):
    """The bytes of the distinct storages, other than the module's own, that the outputs' graph holds."""
    kept = weakref.WeakSet()

    def pack(tensor):
        kept.add(holder := _Kept(tensor))
        return holder

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda holder: holder.tensor):
        output = module(*args, **kwargs or {})
    tensors = [holder.tensor for holder in kept]
    del output
    state = {t.untyped_storage().data_ptr() for t in (*module.parameters(), *module.buffers())}
    return storage_bytes(t for t in tensors if t.untyped_storage().data_ptr() not in state)
