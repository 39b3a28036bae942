"""Cut every factor unevenly, run the op on the pieces, merge, and compare with the whole op."""

import itertools
import math
import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from support.dimension_cases import CASES, r, unit
from torchtailor._torch.schema import op_name, parameters
from torchtailor.graph.quantized import with_handles
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.dimensions import Axis, combine, cuts, factors
from torchtailor.ops.dimensions.rule import keep_whole
from torchtailor.ops.registry import RULES

aten = torch.ops.aten


def overload(name):
    packet, _, suffix = name.partition(".")
    return getattr(getattr(aten, packet), suffix or "default")


def ran(op, args, kwargs=None):
    return Call(op, args, kwargs or {}, op(*copied(args), **kwargs or {}))


def copied(value):
    return tree_map_only(torch.Tensor, torch.clone, value)


def substituted(call, tensors):
    tensors = iter(tensors)
    return tree_map_only(torch.Tensor, lambda _: next(tensors), (call.args, call.kwargs))


def parts_of(factor):
    """The whole factor, then the parts that a reshape or a slice further on would ask for."""
    yield None
    if all(axis is None or axis.covers for axis in factor.inputs):
        for divisor in [n for n in range(2, factor.size) if factor.size % n == 0][:1]:
            yield Axis(0, factor.size // divisor, outer=divisor)
            yield Axis(0, factor.size // divisor, inner=divisor)


def in_pieces(call, cut, inputs, rng):
    edges = [0, *sorted(rng.sample(range(1, cut.size), min(2, cut.size - 1))), cut.size]
    results = []
    for start, stop in itertools.pairwise(edges):
        pieces = [
            axis.take(t, start, stop) if axis else t for t, axis in zip(inputs, cut.inputs, strict=True)
        ]
        own = [piece.clone() if axis else piece for piece, axis in zip(pieces, cut.inputs, strict=True)]
        args, kwargs = substituted(call, own)
        results.append(tensors_in(cut.run(start, stop, *args, **kwargs)))
        for tensor, axis, piece in zip(inputs, cut.inputs, own, strict=True):
            if axis and not tensor.requires_grad:
                axis.put(tensor, piece.detach(), start, stop)
    merged = []
    for how, pieces in zip(cut.outputs, zip(*results, strict=True), strict=True):
        total = None
        for piece in () if isinstance(how, Axis) else pieces:
            total = combine(how, total, piece)
        merged.append(how.join(pieces) if isinstance(how, Axis) else total)
    return merged


def observe(call, run, differentiate):
    """The outputs, and either the inputs afterwards or their gradients."""
    leaves = copied(call.inputs)
    if not differentiate:
        return run(leaves), leaves
    statistics = [call.get(name) for name in ("running_mean", "running_var", "pos_weight")]
    statistics += [call.get("weight")] if "loss" in str(call.op) else []
    for leaf, original in zip(leaves, call.inputs, strict=True):
        leaf.requires_grad_(leaf.is_floating_point() and not any(original is s for s in statistics))
    outputs = run(copied(leaves))
    terms = [(t * torch.arange(t.numel()).view(t.shape).cos()).real.sum() for t in outputs if t.requires_grad]
    if terms:
        sum(terms).backward()
    return outputs, [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def check(call, rng, gradients=True):
    def whole(inputs):
        args, kwargs = substituted(call, inputs)
        return tensors_in(call.op(*args, **kwargs))

    wanted = {flag: observe(call, whole, flag) for flag in {False, gradients}}
    for factor in factors(call, copying=True):
        for cut, differentiate in itertools.product(map(factor.cut, parts_of(factor)), wanted):
            got = observe(call, lambda inputs, cut=cut: in_pieces(call, cut, inputs, rng), differentiate)
            if cut.random or "empty" in str(call.op):
                assert [(t.shape, t.dtype) for t in got[0]] == [(t.shape, t.dtype) for t in call.outputs]
            else:
                expected = wanted[differentiate]
                if factor.copies and not differentiate:
                    expected = expected[0], call.inputs
                if cut.differentiable or not (factor.copies and differentiate):
                    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES}))
def test_pieces_merge_into_the_whole(name):
    rng = random.Random(name)
    for build in [build for other, build in CASES if other == name] * 2:
        count, *args = build(*(rng.randint(3, 6) for _ in range(4)))
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        call = ran(overload(name), tuple(args), kwargs)
        assert len(factors(call)) == count
        check(call, rng, gradients=name not in ("floor_divide", "copy", "lift_fresh_copy"))
        on_meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (call.args, kwargs, call.result))
        assert [c.inputs for c in cuts(Call(call.op, *on_meta))] == [c.inputs for c in cuts(call)]


@pytest.mark.parametrize(
    "name", ["scatter_add", "scatter_add_", "index_add", "index_add_", "scatter_reduce_.two"]
)
def test_the_updates_of_a_scatter_are_cut(name):
    rng, index = random.Random(name), torch.tensor([4, 0, 4, 2, 4, 0, 2])
    index = index if name.startswith("index") else index[:, None].expand(7, 3)
    ways = itertools.product(("sum", "amax", "amin"), (True, False)) if "reduce" in name else [(None, True)]
    for reduce, with_self in ways:
        args = (r(6, 3), 0, index, r(7, 3), *[reduce] * bool(reduce))
        call = ran(overload(name), args, {"include_self": with_self} if reduce else {})
        assert sum(f.copies for f in factors(call, copying=True)) == (reduce != "sum" or with_self)
        check(call, rng)


def test_a_quantised_layer_is_cut_by_rows():
    layer = torch.nn.Linear(5, 7, dtype=torch.float64)
    (handle,) = with_handles([None], {0: ""}, lambda _: layer)
    args, op = (r(3, 4, 5), handle, 7, torch.float64), torch.ops.torchtailor.quantized_linear.default
    call = Call(op, args, {}, op(*args))
    assert len(factors(call)) == 2
    for factor in factors(call):
        with torch.no_grad():
            (merged,) = in_pieces(call, factor.cut(None), call.inputs, random.Random(0))
        torch.testing.assert_close(merged, layer(args[0]))


def test_every_rule_has_a_case():
    ops = [torch.ops.torchtailor.quantized_linear.default, *(overload(name) for name, _ in CASES)]
    tested = {str(op) for op in ops} | {op_name(op) for op in ops}
    assert {
        name for name, rule in RULES.by_name.items() if rule.dimensions not in (None, keep_whole)
    } - tested == set()


def test_ops_tagged_pointwise_are():
    packets = [getattr(aten, name) for name in dir(torch.Tensor) if hasattr(aten, name) and "__" not in name]
    ops = [getattr(p, name) for p in packets if hasattr(p, "overloads") for name in p.overloads()]
    rng, checked = random.Random(0), 0
    for op in (op for op in ops if torch.Tag.pointwise in op.tags and "out" not in str(op)):
        required = sum(p.default is None and not p.keyword_only for p in parameters(op))
        try:
            call = ran(op, (unit(3, 5), unit(5), unit(3, 1))[:required])
        except (RuntimeError, TypeError):
            continue  # It takes other arguments.
        check(call, rng, gradients=False)
        checked += len(cuts(call)) == 2
    assert checked > 150


def test_mean_cross_entropy_with_a_piece_of_ignored_targets():
    targets = torch.tensor([1] * 8 + [-100] * 2)
    (cut,) = cuts(ran(aten.cross_entropy_loss.default, (torch.zeros(10, 7), targets)))
    shares = [cut.run(a, b, torch.zeros(b - a, 7), targets) for a, b in ((0, 4), (4, 8), (8, 10))]
    assert sum(shares).item() == pytest.approx(math.log(7))


def test_an_infinite_bias_is_added_once():
    check(
        ran(aten.addmm.default, (torch.full((3,), -math.inf).double(), r(2, 4), r(4, 3))),
        random.Random(0),
        False,
    )


def test_only_ops_that_draw_are_random():
    assert all(cut.random for cut in cuts(ran(aten.dropout.default, (r(3), 0.5, True))))
    assert not any(cut.random for cut in cuts(ran(aten.dropout.default, (r(3), 0.5, False))))


def test_unknown_ops_and_out_arguments_stay_whole():
    assert cuts(ran(aten.linalg_inv.default, (r(2, 3, 3),))) == []
    assert cuts(ran(aten.add.out, (r(3), r(3)), {"out": r(3)})) == []
    assert cuts(ran(aten.slice.Tensor, (r(5), 0, 1))) == []
