"""How long one op takes on a device."""

from typing import Literal, NamedTuple

from torchtailor.hardware.devices import Device
from torchtailor.ops.call import Call
from torchtailor.ops.cost import Counts

Bound = Literal["compute", "bandwidth", "launch"]


class OpTime(NamedTuple):
    seconds: float
    bound: Bound
    """What takes the largest share of the time."""


def op_time(call: Call, counts: Counts, device: Device) -> OpTime:
    if counts.family == "view":
        return OpTime(0.0, "launch")
    tensors = [*call.inputs, *call.outputs]
    times: dict[Bound, float] = {
        "compute": 2 * counts.macs / (0.75 * device.peak(tensors[0].dtype)) if counts.macs else 0.0,
        "bandwidth": sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        / (0.85 * device.bandwidth),
        "launch": 4e-6,
    }
    bound = max(times, key=times.__getitem__)
    return OpTime(times[bound], bound)


def op_seconds(call: Call, counts: Counts, device: Device) -> float:
    return op_time(call, counts, device).seconds
