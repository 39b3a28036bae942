"""Books collectives on streams of their own, so that only the waits for them cost a step time."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from torchtailor._torch.autograd import running_node
from torchtailor._torch.live import after_backward
from torchtailor._torch.patching import patched
from torchtailor._torch.schema import returns
from torchtailor._torch.storage import resize_dataless
from torchtailor.hardware.fabrics import lag_of_slowest
from torchtailor.hardware.links import Network, collective_seconds, share_taken
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.traits import traits_of
from torchtailor.records.profile import Traffic
from torchtailor.records.shard import Link
from torchtailor.trace import values
from torchtailor.trace.exchanges import group_in
from torchtailor.trace.recorder import Recorder, TracedOp

_LAG = "c10d.wait_for_slowest_rank"


class _Moment(NamedTuple):
    """A time on the trace's clock, with the collective that ends then."""

    seconds: float = 0.0
    kind: str = ""
    nbytes: int = 0


def _computing_seconds(op: TracedOp) -> float:
    return 0.0 if op.facts.time.bound == "communication" or op.facts.name == _LAG else op.facts.time.busy


class Collectives:
    """The collectives of one trace, and the CUDA streams that FSDP runs them from."""

    def __init__(self, recorder: Recorder, network: Callable[[], Network]) -> None:
        self.groups: set[str] = set()
        """The process groups that have been used, each of which has buffers in NCCL."""
        self._recorder, self._network = recorder, functools.cache(network)
        self._arrivals: weakref.WeakKeyDictionary[UntypedStorage, _Moment] = weakref.WeakKeyDictionary()
        self._streams: list[_Stream] = []
        self._numbers = itertools.count()
        self._works: list[_Work] = []
        self.current = self._compute = self._new_stream()

    @contextlib.contextmanager
    def booked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._recorder.communicate = self._book
            stack.callback(setattr, self._recorder, "communicate", None)
            stack.callback(self._works.clear)
            stack.enter_context(patched(UntypedStorage, "resize_", self._resize))
            yield

    @contextlib.contextmanager
    def with_cuda_streams(self) -> Iterator[None]:
        """Give `torch.cpu`, which FSDP takes for a ghost's device, streams that run beside each other."""
        replacements: dict[str, Callable[..., Any]] = {
            "Stream": lambda *_, **__: self._new_stream(),
            "Event": lambda *_, **__: _Event(self),
            "current_stream": lambda *_: self.current,
            "stream": lambda _, stream: self._on(stream),
        }
        with contextlib.ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(patched(torch.cpu, name, replacement))
            yield

    def restart(self) -> None:
        """Call it when the recorder's clock has gone back to zero."""
        self._arrivals.clear()
        for stream in self._streams:
            stream.blocked_until = _Moment()

    def _new_stream(self) -> "_Stream":
        self._streams.append(_Stream(self, len(self._streams)))
        return self._streams[-1]

    @contextlib.contextmanager
    def _on(self, stream: "_Stream") -> Iterator[None]:
        """Its copies and casts stay on the compute stream's clock, since they share the GPU's memory bus."""
        events, outer = self._recorder.ledger.events, self.current
        start, self.current = len(events), stream
        try:
            yield
        finally:
            self.current = outer
            for block, change in events[start:]:
                if change > 0 and not block.stream:
                    block.stream, block.kind = stream.number, "temporary"

    def reached(self, stream: "_Stream") -> _Moment:
        return _Moment(self._recorder.streams.now) if stream is self._compute else stream.blocked_until

    def block(self, stream: "_Stream", until: _Moment) -> None:
        if until.seconds <= self.reached(stream).seconds:
            return
        if stream is self._compute:
            name = f"c10d.wait_for_{until.kind.replace('-', '_')}"
            self._recorder.wait(name, until.nbytes, until.seconds, "communication")
        else:
            stream.blocked_until = until

    def _book(self, call: Call) -> Any:
        kind = traits_of(call.op).exchange
        storages = [tensor.untyped_storage() for tensor in call.outputs]
        if kind is None or kind == "wait":
            for storage in storages:
                self.block(self.current, self._arrivals.pop(storage, _Moment()))
            return call.result if returns(call.op) else None
        group = group_in(call)
        ranks = dist.get_process_group_ranks(group)
        link = self._network().among(ranks)
        nbytes = max(sum(t.nbytes for t in tensors_in(each)) for each in (*call.args[:2], call.result))
        seconds = collective_seconds(kind, nbytes, len(ranks), link)
        done = _Moment(0.0, kind, nbytes)
        if len(ranks) > 1:
            self.groups.add(name := group.group_name)
            nodes = len(ranks) // (link.node_ranks or len(ranks))
            done = done._replace(
                seconds=self._send(name, Traffic(kind, len(ranks), nodes, 1, nbytes, seconds), link)
            )
        if call.op.namespace != "c10d":
            self._arrivals.update(dict.fromkeys(storages, done))
            return call.result
        # C++ holds only its own half of the object.
        self._works.append(work := _Work(self, done, call.outputs if call.get("async_op", True) else []))
        return (call.result, work.boxed()) if len(returns(call.op)) > 1 else work.boxed()

    def _send(self, group: str, traffic: Traffic, link: Link) -> float:
        """Put the op that was noted last on its group's stream, and return when it ends."""
        recorder, device = self._recorder, self._recorder.device
        op, on_gpu = recorder.ops[-1], device.backend == "cuda"
        since = itertools.takewhile(lambda each: not each.facts.traffic, reversed(recorder.ops))
        lag = on_gpu * lag_of_slowest(dist.get_world_size()) * sum(map(_computing_seconds, since))
        end = recorder.streams.enqueue(group, traffic.seconds, self.reached(self.current).seconds)
        recorder.ops[-1] = op._replace(facts=dataclasses.replace(op.facts, traffic=traffic))
        if taken := traffic.seconds * share_taken(device, link):
            name = "c10d.yield_multiprocessors" if on_gpu else "c10d.yield_cores"
            recorder.wait(name, traffic.nbytes, recorder.streams.now + taken, "communication")
        if on_gpu:
            recorder.wait(_LAG, 0, recorder.streams.now + lag, "compute")
        return end + lag

    def _resize(self, proceed: Callable[..., Any], storage: UntypedStorage, nbytes: int) -> Any:
        """FSDP frees a gathered weight, and gets it back, under the tensors that autograd has saved."""
        if (contents := values.contents_of(storage)) is None:
            return proceed(storage, nbytes)
        recorder = self._recorder
        recorder.ledger.use(storage).kind = "parameters"
        resize_dataless(storage, nbytes)
        contents.present, contents.recipe, contents.bounds = False, None, None
        recorder.ledger.resize(storage)
        block = recorder.ledger.use(storage)
        block.scope, block.op = recorder.attribution.locate(running_node())[0], len(recorder.ops)
        return storage


class _Stream:
    def __init__(self, collectives: Collectives, number: int) -> None:
        self._collectives, self.number, self.blocked_until = collectives, number, _Moment()

    def wait_stream(self, other: "_Stream") -> None:
        self._collectives.block(self, self._collectives.reached(other))

    def wait_event(self, event: "_Event | None") -> None:
        if event is not None:
            self._collectives.block(self, event.moment)

    def record_event(self) -> "_Event":
        event = _Event(self._collectives)
        event.record(self)
        return event


class _Event:
    def __init__(self, collectives: Collectives) -> None:
        self._collectives, self.moment = collectives, _Moment()

    def record(self, stream: _Stream | None = None) -> None:
        self.moment = self._collectives.reached(stream or self._collectives.current)

    def synchronize(self) -> None:
        self._collectives.current.wait_event(self)


class _Work(dist.Work):
    """The handle of a collective. It holds the tensors weakly, as their owner may let go after waiting."""

    def __init__(self, collectives: Collectives, done: _Moment, tensors: list[Tensor]) -> None:
        super().__init__()
        self._collectives, self._done, self._tensors = collectives, done, list(map(weakref.ref, tensors))

    def wait(self, timeout: Any = None) -> Any:
        self._collectives.block(self._collectives.current, self._done)
        return True

    def get_future(self) -> Any:
        """A future is waited for in C++, where nothing sees it. DDP does so at the end of backward."""
        if running_node() is None:
            self.wait()
        else:
            after_backward(self.wait)
        future: Any = torch.futures.Future()
        future.set_result([tensor() for tensor in self._tensors])
        return future
