"""Cut ops that need their neighbours into uneven tiles, run each, join them, and compare with the whole."""

import functools
import itertools
import random

import pytest
import torch

from support.dimension_cases import r
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions import halo_factors
from torchtailor.ops.dimensions.statistics import affine_map, moments, normalised

aten = torch.ops.aten


def each(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]


def image(rng, rank, channels=2, low=7):
    return r(rng.randint(1, 2), channels, *each(rng, rank, low, low + 6))


def convolution(rng, rank):
    groups = rng.randint(1, 2)
    tensors = image(rng, rank, 2 * groups, 9), r(3 * groups, 2, *each(rng, rank, 1, 4)), r(3 * groups)
    stride, padding, dilation = each(rng, rank, 1, 3), each(rng, rank, 0, 4), each(rng, rank, 1, 2)
    packet = getattr(aten, f"conv{rank}d")
    return rng.choice(
        [
            (packet.default, *tensors, stride, padding, dilation, groups),
            (packet.default, tensors[0][0], *tensors[1:], stride[:1], padding[:1], dilation[:1], groups),
            (packet.padding, *tensors, [1], rng.choice(["same", "valid"]), dilation, groups),
            (aten.convolution.default, *tensors, stride, padding, dilation, False, [0] * rank, groups),
        ]
    )


def transposed(rng, rank):
    groups = rng.randint(1, 2)
    tensors = image(rng, rank, 2 * groups), r(2 * groups, 3, *each(rng, rank, 1, 4)), r(3 * groups)
    stride, padding, dilation = each(rng, rank, 1, 3), each(rng, rank, 0, 2), each(rng, rank, 1, 2)
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    op = getattr(getattr(aten, f"conv_transpose{rank}d"), "default" if rank == 1 else "input")
    return rng.choice(
        [
            (op, *tensors, stride, padding, extra, groups, dilation),
            (aten.convolution.default, *tensors, stride, padding, dilation, True, extra, groups),
        ]
    )


def pooling(rng, rank):
    kernel, stride, ceil = each(rng, rank, 1, 4), rng.choice([[], each(rng, rank, 1, 3)]), rng.random() < 0.5
    common = image(rng, rank, low=9), kernel, stride, [rng.randint(0, size // 2) for size in kernel]
    if rng.random() < 0.5:
        return getattr(aten, f"max_pool{rank}d").default, *common, each(rng, rank, 1, 2), ceil
    return getattr(aten, f"avg_pool{rank}d").default, *common, ceil, rng.random() < 0.5


def padding(rng, rank):
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    widths = [rng.choice([-2, 0, 1, 5] if mode == "constant" else [0, 1, 5]) for _ in range(2 * rank)]
    widths[::2] = [width or 2 for width in widths[::2]]
    return aten.pad.default, image(rng, rank), widths, mode, 1.5 if mode == "constant" else None


def interpolation(rng, rank):
    linear = (
        "upsample_linear1d",
        rng.choice(["upsample_bilinear2d", "upsample_bicubic2d"]),
        "upsample_trilinear3d",
    )
    name = rng.choice([f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d", linear[rank - 1]])
    source, corners = image(rng, rank), [] if "nearest" in name else [rng.random() < 0.4]
    factors = [rng.choice([0.5, 1.0, 1.5, 2.0, 2.7, 3.0, 7.0]) for _ in range(rank)]
    sizes = [
        rng.choice([int(size * f), rng.randint(2, 30)])
        for size, f in zip(source.shape[2:], factors, strict=True)
    ]
    packet = getattr(aten, name)
    return rng.choice(
        [
            (packet.vec, source, None, *corners, factors),
            (packet.vec, source, sizes, *corners, None),
            (packet.default, source, sizes, *corners),
        ]
    )


def shuffle(rng, rank):
    factor = rank + 1
    if rng.random() < 0.5:
        return aten.pixel_shuffle.default, image(rng, 2, 2 * factor**2), factor
    return aten.pixel_unshuffle.default, r(1, 2, 5 * factor, 3 * factor), factor


def tiles(size, rng):
    return itertools.pairwise(
        [0, *sorted({1, size - 1, *rng.sample(range(1, size), min(2, size - 1))}), size]
    )


def with_gradients(result, tensors):
    weights = torch.arange(result.numel(), dtype=result.dtype).view(result.shape).cos()
    return result, torch.autograd.grad(result, [each for each in tensors if each.requires_grad], weights)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("case", [convolution, transposed, pooling, padding, interpolation, shuffle])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_tiles_join_into_the_whole(case, rank):
    rng = random.Random(f"{case.__name__} {rank}")
    for _ in range(40 // rank):
        op, source, *rest = case(rng, rank)
        tensors = [each.requires_grad_() for each in (source, *rest) if isinstance(each, torch.Tensor)]
        call = Call(op, (source, *rest), {}, op(source, *rest))
        wanted, found = with_gradients(call.result, tensors), halo_factors(call)
        assert len(found) == sum(size > 1 for size in call.result.shape[-(2 if case is shuffle else rank) :])
        for cut in (factor.cut() for factor in found):
            axis = cut.inputs[0]
            pieces = [
                cut.run(start, stop, axis.take(source, start, stop) if axis else source, *rest)
                for start, stop in tiles(cut.size, rng)
            ]
            torch.testing.assert_close(with_gradients(cut.outputs[0].join(pieces), tensors), wanted)


@pytest.mark.parametrize(
    ("shape", "size", "scales"),
    [((131, 89), None, [0.7, 1.01]), ((52, 118), None, [2.01, 3.0]), ((84, 47), [100, 103], None)],
)
def test_no_tile_takes_other_neighbours_for_the_nearest(shape, size, scales):
    """torch has another kernel for small images, such as tiles."""
    op, source = aten.upsample_nearest2d.vec, r(1, 1, *shape)
    call = Call(op, (source, size, scales), {}, op(source, size, scales))
    for cut in (factor.cut() for factor in halo_factors(call)):
        torch.testing.assert_close(
            cut.run(0, 9, cut.inputs[0].take(source, 0, 9), size, scales),
            cut.outputs[0].take(call.result, 0, 9),
        )
    assert halo_factors(Call(op, (source, None, [2.0, 1.5]), {}, op(source, None, [2.0, 1.5])))


@pytest.mark.parametrize("case", [convolution, transposed])
def test_a_thin_slab_in_float32_runs_as_two_halves(case):
    rng = random.Random(case.__name__)
    for _ in range(10):
        op, source, weight, bias, *rest = case(rng, 3)
        source, rest = (
            source[:1].float() if source.ndim == 5 else source.float(),
            (weight.float(), bias.float(), *rest),
        )
        call = Call(op, (source, *rest), {}, op(source, *rest))
        for cut in (factor.cut() for factor in halo_factors(call)):
            pieces = [
                cut.run(*ends, cut.inputs[0].take(source, *ends), *rest) for ends in tiles(cut.size, rng)
            ]
            torch.testing.assert_close(cut.outputs[0].join(pieces), call.result, rtol=1e-4, atol=1e-4)


def in_tiles(op, source, *rest, rng, backend="cpu"):
    call = Call(op, (source, *rest), {}, source)
    factor = rng.choice(halo_factors(call))
    pieces = [factor.inputs[0].take(source, start, stop) for start, stop in tiles(factor.size, rng)]
    statistics = factor.statistics(
        call, sum(moments(piece, backend) for piece in pieces), source.shape[2:].numel()
    )
    affine = affine_map(call, *statistics, source)
    return factor.outputs[0].join([normalised(piece, affine, source.dtype, backend) for piece in pieces])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["group_norm", "instance_norm", "batch_norm"])
def test_a_norm_takes_its_statistics_over_all_tiles(name, rank):
    rng, op = random.Random(f"{name} {rank}"), getattr(aten, name).default
    for has_weights in (True, False):
        source = image(rng, rank, 6).requires_grad_()
        weights = [r(6).requires_grad_() if has_weights else None for _ in range(2)]
        results = []
        for run in (op, *(functools.partial(in_tiles, op, rng=rng, backend=b) for b in ("cpu", "cuda"))):
            running = [torch.full((6,), 0.5, dtype=torch.float64) if has_weights else None for _ in range(2)]
            rest = (
                (2, *weights, 1e-3) if name == "group_norm" else (*weights, *running, True, 0.3, 1e-3, False)
            )
            results.append(
                (with_gradients(run(source, *rest), [source, *weights[: 2 * has_weights]]), running)
            )
        torch.testing.assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.bfloat16, 30), (torch.float16, 500), (torch.float32, 3000)]
)
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_statistics_are_stable_beside_a_large_mean(dtype, mean, backend):
    source = (torch.randn(1, 4, 300, 200, generator=torch.Generator().manual_seed(0)) + mean).to(dtype)
    exact = torch.group_norm(source.double(), 2)
    tiled = in_tiles(
        aten.group_norm.default, source, 2, None, None, 1e-5, rng=random.Random(0), backend=backend
    )
    rounding = max(torch.finfo(dtype).eps * 4, torch.finfo(torch.float32).eps * mean * 2)
    assert tiled.dtype == dtype and (tiled - exact).abs().max() < rounding
