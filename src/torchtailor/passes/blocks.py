"""Which modules are worth recomputing, read from a trace of the model as it is."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from torchtailor.profiling.functions import StepFunction
from torchtailor.profiling.summary import Trace

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# As shares of all that autograd saves. A block is recomputed at once, so a large one would set the peak.
_LARGE, _DOMINANT = 0.1, 0.6
_WORTHWHILE_PART = 0.03
_LAYERS_IN_A_STACK = 3


def is_within(name: str, module: str) -> bool:
    """Return whether a name is that module's, or that of one within it."""
    return not module or name == module or name.startswith(f"{module}.")


class Outline:
    """The tree of the modules that run."""

    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self._modules = dict(model.named_modules())
        self._names = {id(module): name for name, module in self._modules.items()}
        self._trace = trace
        self._homes = self._paths_in_use()
        self._saved: Counter[str] = Counter()
        for block, scope in (trace.saved_earlier | trace.saved).items():
            self._saved.update(dict.fromkeys(scope.owners, block.nbytes))
        self._ops: Counter[str] = Counter()
        work = (op.scope for op in trace.ops if op.phase == "forward" and op.facts.counts.family != "view")
        for scope, count in Counter(work).items():
            self._ops.update(dict.fromkeys(scope.owners, count))
        self._heavy = {name for op in trace.ops if op.facts.counts.macs for name in op.scope.owners}

    def blocks(self) -> list[str]:
        """None contains another: the layers of the model's stacks, and what lies between those."""
        if isinstance(self._modules[""], torch.jit.ScriptModule):
            return []
        return list(self._divide("")) or ([] if isinstance(self._modules[""], StepFunction) else [""])

    def parts(self, name: str) -> list[str]:
        """The children that can free something by being recomputed."""
        least = _WORTHWHILE_PART * self._saved[name]
        return [
            child for child in self._children(name) if self._saved[child] > least and self._ops[child] > 1
        ]

    def is_repeated(self, name: str) -> bool:
        """Whether a step goes through it more than once before it is done with its graph, or may do."""
        return self._trace.calls[name] > self._trace.calls[""] or name in self._trace.differentiated_twice

    def caller(self, name: str) -> str:
        """Return the outermost module around this one that is repeated, and so can be recomputed in turn."""
        keys = name.split(".")
        around = (".".join(keys[:depth]) for depth in range(1, len(keys)))
        return next(filter(self._is_repeated_module, around), name)

    def sequence(self, name: str) -> str:
        """Return the flat `nn.Sequential` that this module is a layer of, or is little more than."""
        if self.cuts(parent := name.rpartition(".")[0]) and self._is_repeated_module(parent):
            return parent
        inner = name
        while not self.cuts(inner) and len(children := list(self._children(inner))) == 1:
            inner = children[0]
        return inner if self.cuts(inner) else name

    def cuts(self, name: str, scale: float = 1) -> tuple[int, ...]:
        """Return where to cut a flat `nn.Sequential`, whose layers each need their input and no more."""
        module = self._modules.get(name)
        if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward:
            return ()
        names = [self._names[id(layer)] for layer in module]
        if 2 * sum(bool(list(self._children(each))) for each in names) >= len(names):
            return ()
        starts = [index for index, each in enumerate(names) if not self.is_light(each)]
        length = max(round(scale * len(starts) ** 0.5), 1)
        return tuple(starts[length::length])

    def _is_repeated_module(self, name: str) -> bool:
        return bool(name and self._trace.calls[name]) and self.is_repeated(name)

    def is_light(self, name: str) -> bool:
        """Whether it has no products, as a norm or an activation."""
        return name not in self._heavy

    def _divide(self, name: str) -> Iterator[str]:
        children = list(self._children(name))
        kinds = Counter(map(self._trace.modules.get, children))
        for child in children:
            is_layer = kinds[self._trace.modules[child]] >= _LAYERS_IN_A_STACK
            if not is_layer and self._is_too_large(child):
                yield from self._divide(child)
            else:
                yield child

    def _is_too_large(self, name: str) -> bool:
        saved, total = self._saved[name], self._saved[""]
        is_divisible = 2 * sum(self._saved[child] for child in self._children(name)) > saved
        calls = max(self._trace.calls[name] / max(self._trace.calls[""], 1), 1)  # each is recomputed alone
        return is_divisible and (
            saved > _DOMINANT * total * calls or (saved > _LARGE * total and self._has_stack(name))
        )

    def _has_stack(self, name: str) -> bool:
        """Whether it holds a container with two composite modules of one class."""
        containers = (module for module in self._modules[name].modules() if isinstance(module, _CONTAINERS))
        for container in containers:
            classes = [
                type(child) for child in container.children() if next(child.children(), None) is not None
            ]
            if len(set(classes)) < len(classes):
                return True
        return False

    def _children(self, name: str) -> Iterator[str]:
        """Yield the children that are called, looking through containers that are not."""
        for key, module in self._modules[name].named_children():
            child, path = self._names[id(module)], f"{self._homes.get(name, name)}.{key}".removeprefix(".")
            # A replica shares TorchScript with the original.
            if self._homes.get(child) != path or isinstance(module, torch.jit.ScriptModule):
                continue
            if self._trace.calls[child]:
                yield child
            else:
                yield from self._children(child)

    def _paths_in_use(self) -> dict[str, str]:
        """Return each module's path as it is first reached. A U-Net may both list and nest its blocks."""
        homes: dict[str, str] = {}
        for path in dict.fromkeys(op.scope.path for op in self._trace.ops if op.phase == "forward"):
            module, keys = self._modules[""], path.split(".") if path else []
            for depth, key in enumerate(keys, 1):
                module = module.get_submodule(key)
                homes.setdefault(self._names[id(module)], ".".join(keys[:depth]))
        return homes
