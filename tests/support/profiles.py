"""Profiles written by hand, for tests of files and views."""

from torchtailor.records.profile import Memory, ModuleCost, OpCost, Phases, StepSummary
from torchtailor.report.profile import Profile


def module(kind, params, macs, saved=0):
    macs_by_phase, flops = Phases(macs, 2 * macs, 0), Phases(2 * macs, 4 * macs, 0)
    return ModuleCost(
        kind=kind,
        params=params,
        calls=1,
        macs=macs_by_phase,
        flops=flops,
        seconds=None,
        saved=saved,
        output_shapes=((2, 8),),
    )


def stack_of(widths, prefix="layers"):
    """A model with a block for each width, and a head."""
    total = sum(widths)
    modules = {"": module("Net", 1000 * total + 500, 10**9 * (total + 1), 2**20 * total)}
    modules[prefix] = module("ModuleList", 1000 * total, 10**9 * total, 2**20 * total)
    for index, width in enumerate(widths):
        modules[f"{prefix}.{index}"] = module("Block", 1000 * width, 10**9 * width, 2**20 * width)
        modules[f"{prefix}.{index}.fc"] = module("Linear", 1000 * width, 10**9 * width, 2**19 * width)
    return {**modules, "head": module("Linear", 500, 10**9)}


def sample_profile(modules=None, **changes):
    modules = modules or stack_of([1, 1, 1])
    root, gib = modules[""], 2**30
    op = OpCost(
        name="aten.mm",
        module="head",
        phase="backward",
        input_shapes=((2, 4), (4, 8)),
        output_shapes=((2, 8),),
        dtype="float32",
        macs=64,
        flops=128,
        seconds=None,
        live=8 * gib,
    )
    fields = {
        "step": StepSummary("Net", ("x=2x4:float32",), True, "AdamW", 1, None, "cpu"),
        "params": root.params,
        "trainable_params": root.params,
        "macs": root.macs,
        "flops": root.flops,
        "seconds": None,
        "memory": Memory(8 * gib, gib, 0, 0, gib, 2 * gib, 4 * gib, 0, saved=root.saved),
        "modules": modules,
        "ops": (op,),
        "uncounted": (),
        "assumptions": (),
    }
    return Profile(**{**fields, **changes})
