"""MACs of a real run with fusion switched off. It shares no code with the package."""

import contextlib
import re

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FUSED = re.compile("attention|rnn|lstm|gru|encoder_layer|linear$|_mm$|matmul|conv(?!ert)")


def _matrices(left, right):
    """Every element on the left meets every column on the right."""
    return left.numel() * (right.shape[-1] if right.dim() > 1 else 1)


def _sliding(source, weight, output, transposed):
    """Every weight is used once at each position of each sample."""
    positions = (source if transposed else output).shape[2:].numel()
    return weight.numel() * positions * len(source)


def _groups(left, right, offsets=None, *_):
    """Cut the operands at the real offsets, and add up the groups' products."""
    if offsets is None:
        return _matrices(left, right)
    total, start = 0, 0
    for group, end in enumerate(offsets.tolist()):
        if right.dim() == 3:
            total += _matrices(left[start:end], right[group])
        elif left.dim() == 3:
            total += _matrices(left[group], right[:, start:end])
        else:
            total += _matrices(left[:, start:end], right[start:end])
        start = end
    return total


def _macs(name, args, result):
    if name in ("mm", "bmm", "mv", "dot", "vdot"):
        return _matrices(args[0], args[1])
    if name in ("addmm", "baddbmm", "addmv", "addbmm"):
        return _matrices(args[1], args[2])
    if name == "_grouped_mm":
        return _groups(*args)
    if name == "convolution":
        return _sliding(args[0], args[1], result, args[6])
    if name == "convolution_backward":
        return _sliding(args[1], args[2], args[0], args[7]) * sum(args[10][:2])
    assert not _FUSED.search(name), f"{name} hides products from the reference"
    return 0


class MacCounter(TorchDispatchMode):
    macs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.macs += _macs(func.overloadpacket.__name__.removesuffix("_"), args, result)
        return result


@contextlib.contextmanager
def unfused():
    """Attention, recurrent layers and the encoder run as plain matrix products."""
    fast_path, onednn = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled = onednn


def default_loss(output):
    if getattr(output, "loss", None) is not None:
        return output.loss
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    return sum(tensor.sum() for tensor in tensors if tensor.is_floating_point())


def reference_macs(model, args=(), kwargs=None, *, train=False):
    """`(forward, backward)`. It really runs the model, which it leaves in that mode and with gradients."""
    model.train(train)
    with unfused(), torch.set_grad_enabled(train):
        with MacCounter() as forward:
            output = model(*args, **(kwargs or {}))
        with MacCounter() as backward:
            if train:
                default_loss(output).backward()
    return forward.macs, backward.macs
