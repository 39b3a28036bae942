"""Calls for every dimension rule, on random shapes.

A case is `sizes -> (how many factors can be cut, arguments)`; a trailing dict holds keyword arguments.
"""

import torch

CASES = []


def case(ops, *builders):
    CASES.extend((op, build) for op in ops.split() for build in builders)


def r(*shape):
    return torch.randn(shape, dtype=torch.float64)


def unit(*shape):
    return torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1


def ints(high, *shape):
    return torch.randint(high, shape)


def flags(*shape):
    return torch.rand(shape) > 0.5


def ignoring(classes, *shape):
    targets = ints(classes, *shape)
    targets[-2:] = -100
    return targets


def spread(rows, *shape):
    """Indices that do not collide along the first dimension."""
    return torch.rand(rows, *shape[1:]).argsort(0)[: shape[0]]


CPU = torch.device("cpu")

# Pointwise ops and factories
case(
    """alias detach contiguous lift_fresh_copy _to_copy zero_ negative hardswish hardswish_ log_sigmoid gelu_
    relu6_ hardtanh_ leaky_relu_ elu_ hardsigmoid_ mish_ zeros_like ones_like empty_like rand_like randn_like
    uniform_ normal_ real data""",
    lambda a, b, c, d: (3, r(a, b, c)),
)
case("imag view_as_real", lambda a, b, c, d: (2, torch.complex(r(a, b), r(a, b))))
case("view_as_complex", lambda a, b, c, d: (2, r(a, b, 2)))
case("bernoulli bernoulli_.float", lambda a, b, c, d: (2, unit(a, b)))
case("to.dtype", lambda a, b, c, d: (2, r(a, b), torch.float32))
case("to.device", lambda a, b, c, d: (2, r(a, b), CPU, torch.float32))
case("to.dtype_layout", lambda a, b, c, d: (2, r(a, b), {"dtype": torch.float32}))
case("to.other type_as", lambda a, b, c, d: (2, r(a, b), torch.ones(c)))
case("fill.Scalar fill_.Scalar full_like", lambda a, b, c, d: (2, r(a, b), 2.0))
case(
    """copy copy_ floor_divide multiply.Tensor divide.Tensor subtract.Tensor rsub.Tensor isclose max.other
    min.other complex polar add.Tensor mul_.Tensor""",
    lambda a, b, c, d: (3, unit(a, b, c), unit(b, 1)),
)
case("mul.Tensor", lambda a, b, c, d: (3, r(a, 1, c), r(b, 1)), lambda a, b, c, d: (1, r(a), 2.0))
case(
    "__and__.Tensor __or__.Tensor __xor__.Tensor __iand__.Tensor __ior__.Tensor",
    lambda a, b, c, d: (2, flags(a, b), flags(b)),
)
case("masked_fill.Scalar masked_fill_.Scalar", lambda a, b, c, d: (3, r(a, b, c), flags(a, 1, c), -1.0))
case("where.self", lambda a, b, c, d: (3, flags(a, 1, 1), r(b, 1), r(c)))
case("where.ScalarSelf", lambda a, b, c, d: (2, flags(a, 1), 1.0, r(c)))
case("where.ScalarOther", lambda a, b, c, d: (2, flags(a, 1), r(c), 1.0))
case("where.Scalar", lambda a, b, c, d: (2, flags(a, b), 0.0, 1.0))
case(
    "dropout dropout_ native_dropout alpha_dropout",
    lambda a, b, c, d: (2, r(a, b), 0.5, True),
    lambda a, b, c, d: (2, r(a, b), 0.5, False),
)
case("feature_dropout feature_dropout_", lambda a, b, c, d: (2, r(a, b, c, d), 0.5, True))
case("prelu", lambda a, b, c, d: (3, r(a, b, c), r(b)), lambda a, b, c, d: (1, r(a), r(1)))
case("zeros ones empty.memory_format rand randn", lambda a, b, c, d: (2, [a, 1, b]))
case("full", lambda a, b, c, d: (2, [a, b], 3))
case("new_zeros new_ones new_empty", lambda a, b, c, d: (2, r(c), [a, b]))
case("new_full", lambda a, b, c, d: (2, r(a, b), [a, b], 3))
case("arange", lambda a, b, c, d: (1, a * b))
case("arange.start_step", lambda a, b, c, d: (1, 0.1, a, 0.3))
case("linspace.default", lambda a, b, c, d: (1, 0, 1, a * b))
case("triu tril", lambda a, b, c, d: (3, r(a, b, c), d - 4), lambda a, b, c, d: (2, flags(a, a)))

# Shapes
case(
    "view.default reshape _unsafe_view",
    lambda a, b, c, d: (3, r(a, b, c), [-1, c]),
    lambda a, b, c, d: (4, r(a * b, c * d), [a, b * c, 1, d]),
    lambda a, b, c, d: (2, r(6, 4, a), [4, 6, a]),
    lambda a, b, c, d: (2, r(a, 2, 3, b), [a, 3, 2, b]),
    lambda a, b, c, d: (0, r(0, a), [a, 0]),
)
case("view_as reshape_as", lambda a, b, c, d: (3, r(a, b, c), r(a * b, c)))
case("flatten.using_ints", lambda a, b, c, d: (3, r(a, b, c), 1))
case("ravel", lambda a, b, c, d: (2, r(a, b)))
case("unflatten.int", lambda a, b, c, d: (3, r(a, b * c), -1, [b, c]))
case("squeeze", lambda a, b, c, d: (2, r(a, 1, b)))
case("squeeze.dim unsqueeze", lambda a, b, c, d: (2, r(a, 1, b), -2), lambda a, b, c, d: (2, r(a, 1, b), 0))
case("permute", lambda a, b, c, d: (3, r(a, b, c), [2, 0, -2]))
case("transpose.int swapaxes swapdims movedim.int moveaxis.int", lambda a, b, c, d: (3, r(a, a, c), 0, -1))
case("t mT numpy_T", lambda a, b, c, d: (2, r(a, b)))
case("expand broadcast_to", lambda a, b, c, d: (3, r(b, 1), [a, b, c]))
case("expand", lambda a, b, c, d: (2, r(b, 1), [-1, c]))
case("expand_as", lambda a, b, c, d: (3, r(b, 1), r(a, b, c)))
case("broadcast_tensors", lambda a, b, c, d: (2, [r(a, 1), r(b)]))
case("repeat", lambda a, b, c, d: (5, r(a, 1, b), [c, 1, d, 2]))
case(
    "repeat_interleave.self_int",
    lambda a, b, c, d: (3, r(a, b), c, 1, {"output_size": b * c}),
    lambda a, b, c, d: (0, r(a, b), c),
)

# Along a dimension
case(
    """softmax.int _safe_softmax log_softmax.int cumsum cumprod logcumsumexp cummax cummin sort argsort glu
    unbind.int""",
    lambda a, b, c, d: (2, r(a, 2 * b, c), -2),
)
case("_softmax _log_softmax", lambda a, b, c, d: (2, r(a, b, c), 1, False))
case("topk diff", lambda a, b, c, d: (2, r(a, b, c), 1))
case("slice_scatter", lambda a, b, c, d: (1, r(a, b), r(a, 1), 1, 1, 2))
case("tensor_split.sections", lambda a, b, c, d: (1, r(a, b), 2))
case("tensor_split.indices", lambda a, b, c, d: (1, r(a, b), [1], 1))
case("flip", lambda a, b, c, d: (1, r(a, b, c), [0, -1]))
case("roll", lambda a, b, c, d: (2, r(a, b, c), [1], [1]), lambda a, b, c, d: (0, r(a, b), [1]))
case(
    "slice.Tensor",
    lambda a, b, c, d: (2, r(a, b), 1, 0, 2**62),
    lambda a, b, c, d: (2, r(a, b + 2), -1, 1, -1),
    lambda a, b, c, d: (2, r(a + 1, b), 0, -a),
    lambda a, b, c, d: (1, r(a, b), 1, 1, 2),
    lambda a, b, c, d: (1, r(a, b), 1, None, None, 2),
)
case("narrow.default", lambda a, b, c, d: (2, r(a, b + 3), 1, -b - 1, b))
case("split.Tensor", lambda a, b, c, d: (2, r(a, 3 * b), b, -1), lambda a, b, c, d: (1, r(a, b + 1), b, 1))
case("split_with_sizes", lambda a, b, c, d: (2, r(2 * a, b), [a, a]), lambda a, b, c, d: (1, r(5, b), [1, 4]))
case("chunk", lambda a, b, c, d: (2, r(a, 2 * b), 2, 1), lambda a, b, c, d: (1, r(7, b), 3))
case(
    "cat concat concatenate",
    lambda a, b, c, d: (1, [r(a, b), r(a, 1)], -1),
    lambda a, b, c, d: (2, [r(a, b), r(a, b)]),
    lambda a, b, c, d: (3, [r(0), r(a, b, c)], -2),
)
case("select.int", lambda a, b, c, d: (2, r(a, b, c), 1, -1))
case("select_scatter", lambda a, b, c, d: (2, r(a, b, c), r(a, c), 1, 0))
case("stack", lambda a, b, c, d: (2, [r(a, b), r(a, b)], -1))
case("unfold", lambda a, b, c, d: (1, r(a, b), 0, 2, 1))
case("pad constant_pad_nd", lambda a, b, c, d: (2, r(a, b, c), [0, 0, -1, 1]))
case("pad", lambda a, b, c, d: (3, r(a, b, c, d), [1, 1, 0, 0], "reflect"))

# Indexing
case(
    "embedding",
    lambda a, b, c, d: (4, r(a, b), ints(a, c, d)),
    lambda a, b, c, d: (3, r(a, b), ints(a, c * d), 1),
    lambda a, b, c, d: (1, r(a, b), ints(a, c, d), -1, True),
)
case("one_hot", lambda a, b, c, d: (2, ints(c, a, b), c), lambda a, b, c, d: (0, ints(c, a, b)))
case("index_select", lambda a, b, c, d: (3, r(a, b, c), -2, ints(b, b)))
case("index_add index_add_ index_copy index_copy_", lambda a, b, c, d: (1, r(a, b), 0, spread(a, 2), r(2, b)))
case(
    "gather",
    lambda a, b, c, d: (3, r(a, b, c), -2, ints(b, a, d, c)),
    lambda a, b, c, d: (1, r(a, b, c), 1, ints(b, 1, b, c - 1)),
)
case(
    "scatter.src scatter_.src scatter_add scatter_add_",
    lambda a, b, c, d: (2, r(a, b, c), 0, spread(a, 2, b, c), r(2, b, c)),
)
case("scatter.value", lambda a, b, c, d: (1, r(a, b, c), 0, spread(a, 2, 1, c), 1.0))
case(
    "scatter_reduce.two scatter_reduce_.two",
    lambda a, b, c, d: (1, r(a, b), 0, ints(a, c, b), r(c, b), "amax"),
)
case(
    "index.Tensor",
    lambda a, b, c, d: (4, r(a, b, c, d), [None, ints(b, d, 1), ints(c, a)]),
    lambda a, b, c, d: (3, r(a, b, c, d), [None, ints(b, d), None, ints(d, d)]),
    lambda a, b, c, d: (1, r(a, b), [torch.tensor(1)]),
    lambda a, b, c, d: (0, r(a, b), [flags(a)]),
)
case("index_put index_put_", lambda a, b, c, d: (2, r(a, b, c), [None, ints(b, d)], r(d, c), True))

# Reductions
case(
    "sum.dim_IntList nansum mean.dim amax amin",
    lambda a, b, c, d: (3, r(a, b, c), [0, -1]),
    lambda a, b, c, d: (3, r(a, b, c), [1], True),
)
case("sum mean max.default min.default", lambda a, b, c, d: (2, r(a, b)))
case("any all", lambda a, b, c, d: (2, flags(a, b)))
case("any.dim all.dim", lambda a, b, c, d: (2, flags(a, b), 0))
case("max.dim min.dim argmax argmin prod.dim_int", lambda a, b, c, d: (2, r(a, b, c), 1))
case("logsumexp var.dim std.dim var_mean.dim std_mean.dim", lambda a, b, c, d: (1, r(a, b, c), [0, 2]))
case("linalg_vector_norm norm.ScalarOpt_dim", lambda a, b, c, d: (2, r(a, b, c), 2, [-1], True))

# Losses: none, mean, sum
for how in range(3):
    case(
        "mse_loss l1_loss smooth_l1_loss huber_loss kl_div",
        lambda a, b, c, d, how=how: (2, r(a, b), unit(a, b), how),
    )
    case("binary_cross_entropy", lambda a, b, c, d, how=how: (2, unit(a, b), unit(a, b), None, how))
    case(
        "binary_cross_entropy_with_logits",
        lambda a, b, c, d, how=how: (2, r(a, b), unit(a, b), None, unit(b), how),
    )
    case(
        "nll_loss nll_loss_nd", lambda a, b, c, d, how=how: (1, r(a + 2, b), ignoring(b, a + 2), unit(b), how)
    )
    case(
        "cross_entropy_loss",
        lambda a, b, c, d, how=how: (1, r(a + 2, b), ignoring(b, a + 2), None, how),
        lambda a, b, c, d, how=how: (2, r(a + 2, b, c), ignoring(b, a + 2, c), unit(b), how, -100, 0.1),
        lambda a, b, c, d, how=how: (2, r(a, b, c), unit(a, b, c), unit(b), how),
    )

# Products
case("mm matmul", lambda a, b, c, d: (3, r(a, b), r(b, c)))
case("bmm matmul", lambda a, b, c, d: (4, r(d, a, b), r(d, b, c)))
case("mv matmul", lambda a, b, c, d: (2, r(a, b), r(b)))
case("dot matmul", lambda a, b, c, d: (1, r(a), r(a)))
case("matmul", lambda a, b, c, d: (5, r(d, 1, a, b), r(a, b, c)), lambda a, b, c, d: (3, r(b), r(a, b, c)))
case("addmm", lambda a, b, c, d: (3, r(c), r(a, b), r(b, c), {"beta": 2, "alpha": 3}))
case("addmv", lambda a, b, c, d: (2, r(a), r(a, b), r(b)))
case("baddbmm", lambda a, b, c, d: (4, r(d, 1, c), r(d, a, b), r(d, b, c)))
case("linear", lambda a, b, c, d: (4, r(d, a, b), r(c, b), r(c)), lambda a, b, c, d: (2, r(b), r(c, b)))
case("outer", lambda a, b, c, d: (2, r(a), r(b)))
case(
    "einsum",
    lambda a, b, c, d: (5, "...qc, ...kc -> ...qk", [r(a, 1, b, c), r(d, b, c)]),
    lambda a, b, c, d: (3, "kj,jA", [r(a, b), r(b, c)]),
    lambda a, b, c, d: (1, "iij->ij", [r(a, a, b)]),
    lambda a, b, c, d: (3, "i...j,j->i", [r(a, b, c), r(1)]),
)

# Sequences
case(
    "scaled_dot_product_attention",
    lambda a, b, c, d: (3, r(a, b, c, 4), r(a, b, d, 4), r(a, b, d, 2), r(a, 1, c, d)),
    lambda a, b, c, d: (3, r(a, b, c, 4), r(a, 1, d, 4), r(a, 1, d, 4), torch.arange(d)[None] != 1),
    lambda a, b, c, d: (3, r(a, b, c, 4), r(a, b, d, 4), r(a, b, d, 4), None, 0.0, True, {"scale": 0.3}),
    lambda a, b, c, d: (3, r(a * b, c, 4), r(a, d, 4), r(a, d, 4), r(a * b, c, d), {"enable_gqa": True}),
    lambda a, b, c, d: (2, r(a, c, 4), r(1, d, 4), r(1, d, 4), {"is_causal": True, "enable_gqa": True}),
    lambda a, b, c, d: (2, r(a, c, 4), r(a, d, 4), r(a, d, 4), None, 0.5),
)


def recurrent(gates, batch_first):
    def build(a, b, c, d):
        state = r(1, a if batch_first else b, d)
        weights, hidden = (
            [r(gates * d, c), r(gates * d, d)],
            [state, r(*state.shape)] if gates == 4 else state,
        )
        return 1, r(a, b, c), hidden, weights, False, 1, 0.0, False, False, batch_first

    return build


for cell, count in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items():
    case(f"{cell}.input", recurrent(count, True), recurrent(count, False))

# Norms
case("layer_norm native_layer_norm", lambda a, b, c, d: (2, r(a, b, c, d), [c, d], r(c, d), r(c, d), 1e-5))
case("rms_norm", lambda a, b, c, d: (2, r(a, b, c), [c], r(c)))
case("group_norm", lambda a, b, c, d: (2, r(a, b * c, d), b, r(b * c), r(b * c)))
case(
    "batch_norm instance_norm",
    lambda a, b, c, d: (1, r(a, b, c), r(b), r(b), r(b), unit(b), True, 0.1, 1e-5, False),
    lambda a, b, c, d: (3, r(a, b, c), r(b), r(b), r(b), unit(b), False, 0.1, 1e-5, False),
)
case("instance_norm", lambda a, b, c, d: (2, r(a, b, c), r(b), r(b), None, None, True, 0.1, 1e-5, False))


# Space
def spatial(n):
    space, ones = [4] * n, [1] * n
    case(
        f"conv{n}d",
        lambda a, b, c, d: (3, r(a, b, *space), r(c, b, *[3] * n), r(c), [2], [1]),
        lambda a, b, c, d: (3, r(d * b, *space), r(d * c, b, *[2] * n), r(d * c), [1], [0], [1], d),
        lambda a, b, c, d: (3 + n, r(a, b, *space), r(c, b, *ones)),
    )
    case(
        f"conv{n}d.padding",
        lambda a, b, c, d: (2, r(a, b, *space), r(b, 1, *[3] * n), None, ones, "same", ones, b),
    )
    case(
        f"conv_transpose{n}d.input" if n > 1 else "conv_transpose1d",
        lambda a, b, c, d: (4, r(a, d * b, *space), r(d * b, c, *[2] * n), r(d * c), [2], [0], [0], d),
    )
    case(
        "convolution",
        lambda a, b, c, d: (3, r(a, b, *space), r(b, c, *ones), r(c), [2], [0], [1], True, [1], 1),
    )
    case(
        f"max_pool{n}d avg_pool{n}d adaptive_avg_pool{n}d adaptive_max_pool{n}d upsample_nearest{n}d",
        lambda a, b, c, d: (2, r(a, b, *space), [2] * n),
    )
    case(f"_upsample_nearest_exact{n}d", lambda a, b, c, d: (2, r(a, b, *space), [2] * n))
    smooth = ["linear1d.vec", "bilinear2d.vec upsample_bicubic2d.vec", "trilinear3d.vec"][n - 1]
    case(f"upsample_{smooth}", lambda a, b, c, d: (2, r(a, b, *space), None, False, [1.5] * n))


for rank in (1, 2, 3):
    spatial(rank)
case("max_pool2d_with_indices _adaptive_avg_pool2d", lambda a, b, c, d: (2, r(a, b, 5, 5), [2, 2]))
case("pixel_shuffle pixel_unshuffle", lambda a, b, c, d: (1, r(a, 4, 4, 4), 2))
