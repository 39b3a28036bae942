"""Spatial tiles as users meet them, against the plain model and the real allocator."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from support.allocator import real_peak, tensors_of, transient_peak
from support.chunk_models import (
    Function,
    assert_same_outputs,
    checked_plan,
    fixed_bytes,
    regions_of,
    share_of,
)
from support.fitting import slow
from support.tile_models import edsr, imported, monai_dynunet, monai_unet, vae, vdsr


def sweeps_of(plan):
    return [
        each for rewrite in plan.rewrites if rewrite.recipe.tiles for each in rewrite.recipe.tiles.regions
    ]


def share(plan):
    fixed = fixed_bytes(plan.before)
    return (plan.after.memory.peak - fixed) / (plan.before.memory.peak - fixed)


class UNet(nn.Module):
    def __init__(self, rank=2, norm="InstanceNorm", dropout=0.0, width=16):
        super().__init__()

        def of(name):
            return getattr(nn, f"{name}{rank}d")

        def block(inputs, outputs, stride=1):
            conv = of("Conv")(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(conv, of(norm)(outputs, affine=True), nn.Dropout(dropout), nn.SiLU())

        self.first = nn.Sequential(block(1, width), block(width, width))
        self.down = nn.Sequential(block(width, 2 * width, 2), of("ConvTranspose")(2 * width, width, 2, 2))
        self.last = nn.Sequential(block(2 * width, width), block(width, width), of("Conv")(width, 2, 1))

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([self.down(skip), skip], 1))


def trained(model, x):
    torch.manual_seed(1)
    output = model(x)
    gradients = torch.autograd.grad(output.sin().mean(), list(model.parameters()))
    return output, gradients, [each.clone() for each in model.buffers()]


@pytest.mark.parametrize(
    "model", [pytest.param(lambda: edsr(16, 2), marks=slow), lambda: vdsr(16, 6)], ids=["edsr", "vdsr"]
)
def test_a_network_without_norms_reaches_a_tenth_and_computes_no_row_twice(model):
    model = model()
    plan = checked_plan(model, (torch.randn(1, model[0].in_channels, 331, 97),), budget=0.1)
    assert sweeps_of(plan) and plan.after.macs.total == plan.before.macs.total


def test_a_saved_plan_for_a_vae_serves_every_smaller_image(tmp_path, capsys):
    model, latents = vae((16, 32, 32), 1, 8), torch.randn(1, 4, 37, 29)
    with torch.device("meta"):
        weightless = vae((16, 32, 32), 1, 8)
    budget = share_of(0.4, model.decode, latents)
    tt.chunk(weightless.decode, latents.to("meta"), budget=budget, device="cpu").save(tmp_path / "plan.json")
    plan = tt.load(tmp_path / "plan.json")
    fitted = plan.apply(copy.deepcopy(model), inplace=True)
    assert "tiles of up_blocks" in str(plan) and "= moments(" in plan.code
    for height, width in ((37, 29), (36, 11), (9, 29), (1, 2)):
        part = latents[:, :, :height, :width].clone()
        with torch.no_grad():
            found, wanted = fitted.decode(part).sample, model.decode(part).sample
            assert fixed_bytes(plan.before) + transient_peak(lambda z=part: fitted.decode(z)) <= budget
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
        assert found.stride() == wanted.stride() or height == 1
    assert "planning again" not in capsys.readouterr().err


@slow
def test_stable_diffusions_decoder_reaches_a_quarter_at_full_size():
    with torch.device("meta"):
        model, latents = vae(), torch.randn(1, 4, 257, 251)
    plan = tt.chunk(model.decode, latents, budget="min", device="h100")
    assert share(plan) < 0.25 and plan.after.flops.total < 1.5 * plan.before.flops.total


@pytest.mark.parametrize(
    ("verb", "norm", "dropout"), [(tt.chunk, "BatchNorm", 0.2), (tt.fit, "InstanceNorm", 0)]
)
def test_training_has_the_plain_gradients_and_running_statistics(verb, norm, dropout, capsys):
    model, x = UNet(norm=norm, dropout=dropout), torch.randn(1, 1, 202, 86)
    budget = share_of(0.35, model, x, train=True)
    plan = verb(model, x, budget=budget, train=True)
    fitted = plan.apply(copy.deepcopy(model))
    assert sweeps_of(plan)
    for image in (x, x[:, :, :110, :50].clone()):
        torch.testing.assert_close(trained(fitted, image), trained(model, image), rtol=1e-3, atol=2e-5)
    assert real_peak(fitted, x, train=True) <= budget
    assert "planning again" not in capsys.readouterr().err


def test_a_smaller_volume_is_not_unfolded():
    """torch unfolds a volume that it thinks small, which then takes more memory than a larger one."""
    model, x = UNet(rank=3, width=8).eval(), torch.randn(1, 1, 56, 52, 20)
    plan = checked_plan(
        model, (x,), budget=0.35
    )  # with AVX2, whose kernels take more scratch, the least is 0.325
    fitted, smaller = plan.apply(model), x[:, :, :44, :28].clone()
    assert real_peak(model, smaller) > plan.budget >= real_peak(fitted, smaller)
    assert_same_outputs(fitted, model, (smaller,))


def test_loops_take_over_where_tiles_end():
    def forward(self, x):
        rows = self.convs(x).flatten(2).mT.cumsum(1)[:, ::8]
        return (rows @ rows.mT).softmax(-1) @ rows

    convs = nn.Sequential(nn.Conv2d(1, 64, 3, padding=1), nn.GELU(), nn.Conv2d(64, 2, 3, padding=1))
    plan = checked_plan(Function(forward, convs=convs), (torch.randn(1, 1, 121, 75),), budget=0.2)
    assert sweeps_of(plan) and regions_of(plan)


def test_a_smaller_image_that_takes_another_branch():
    def forward(self, x):
        return self.net(F.pad(x, (0, 0, 0, 1)) if x.shape[2] % 2 else x)

    model, x = Function(forward, net=UNet()).eval(), torch.randn(1, 1, 121, 64)
    plan = checked_plan(model, (x,), budget=0.3)
    fitted, smaller = plan.apply(model), x[:, :, :120].clone()
    assert_same_outputs(fitted, model, (smaller,))
    assert real_peak(fitted, smaller) <= plan.budget


def test_a_smaller_image_at_which_an_op_cannot_be_tiled():
    """Below 100 pixels this scale leaves the size as it is, and torch's kernels then disagree."""
    wide, narrow = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 1, 3, padding=1)
    model = nn.Sequential(wide, nn.Upsample(scale_factor=1.01), narrow).double()
    plan = checked_plan(model, (torch.randn(1, 1, 201, 101).double(),), budget=0.1)
    fitted, x = plan.apply(model), torch.randn(1, 1, 99, 101).double()
    assert sweeps_of(plan)
    assert_same_outputs(fitted, model, (x,))
    assert real_peak(fitted, x) <= plan.budget
    with pytest.raises(tt.PlanError, match="over the budget"), torch.no_grad():
        fitted(torch.randn(1, 1, 201, 99).double())


def test_the_least_memory_says_when_it_costs_much_time():
    model, x = Function(lambda _, x: (x[:, None] * x).sin().cos().sum(1)), torch.randn(300)
    with pytest.warns(UserWarning, match="times the time"):
        plan = tt.chunk(model, x, budget="min")
    assert "A larger one may be much faster" in " ".join(str(plan).split())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tt.chunk(model, x, budget=plan.budget)


@pytest.mark.parametrize(("aggregation", "train"), [("mean", True), ("max", False)])
def test_messages_are_chunked_by_edges(aggregation, train):
    layers = imported("torch_geometric.nn")
    model = layers.EdgeConv(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)), aggregation)
    args = torch.randn(301, 8), torch.randint(290, (2, 20011))
    budget = share_of(0.15, model, args, train=train)
    plan = tt.chunk(model, args, budget=budget, train=train)
    fitted = plan.apply(model)
    assert any(region.size == 20011 for region in regions_of(plan))
    plan.verify(model, args)
    assert real_peak(fitted, args, train=train) <= budget


@pytest.mark.parametrize(("name", "train"), [("GCNConv", True), ("GATConv", False)])
def test_the_number_of_edges_may_depend_on_the_self_loops(name, train):
    model = getattr(imported("torch_geometric.nn"), name)(8, 64)
    x, edges = torch.randn(101, 8), torch.randint(101, (2, 10007))
    budget = share_of(0.3, model, (x, edges), train=train)
    fitted = tt.chunk(model, (x, edges), budget=budget, train=train).apply(model)
    for each in (edges, edges % 3, edges[:1].repeat(2, 1), torch.stack([edges[0], (edges[0] + 1) % 101])):
        assert real_peak(fitted, (x, each), train=train) <= budget
        results = (
            [(y := m(x, each), torch.autograd.grad(y.sin().sum(), m.lin.weight)) for m in (fitted, model)]
            if train
            else ()
        )
        torch.testing.assert_close(results[:1], results[1:], rtol=1e-3, atol=1e-3)
        if not train:
            assert_same_outputs(fitted, model, (x, each))


def test_a_mean_over_as_many_rows_as_a_mask_selects():
    model = Function(
        lambda _, x: (lambda big: (big.mean(0), big.sum(1)))((x[x > 0][:, None] * torch.ones(64)).sin())
    )
    x = torch.randn(5003)
    fitted = tt.chunk(model, x, budget="min").apply(model)
    for each in (x, x - 1, x.abs()):
        assert_same_outputs(fitted, model, (each,))


@slow
def test_a_frozen_encoder_in_a_training_step():
    def forward(self, x):
        with torch.no_grad():
            latents = self.vae.encode(x).latent_dist.mean
        return self.head(latents)

    model, x = (
        Function(forward, vae=vae((32, 32, 32), 1, 8), head=nn.Conv2d(4, 4, 3)),
        torch.randn(1, 3, 200, 168),
    )
    model.vae.requires_grad_(False)
    plan = tt.fit(model, x, budget=share_of(0.45, model, x, train=True), train=True)
    assert sweeps_of(plan) and plan.verify(model, x).peak <= plan.budget


@slow
@pytest.mark.parametrize("name", ["AutoencoderKLWan", "AutoencoderKLCogVideoX", "AutoencoderKLHunyuanVideo"])
def test_a_video_decoder_with_causal_convolutions(name):
    sizes = {
        "block_out_channels": (8, 16, 16, 16),
        "latent_channels": 4,
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    sizes = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1} if "Wan" in name else sizes
    model, latents = getattr(imported("diffusers"), name)(**sizes).eval(), torch.randn(1, 4, 3, 13, 15)
    budget = share_of(0.4, model.decode, latents)
    plan = tt.chunk(model.decode, latents, budget=budget)
    fitted = plan.apply(copy.deepcopy(model), inplace=True)
    assert sweeps_of(plan)
    for part in (latents, latents[..., :11, :9].clone()):
        with torch.no_grad():
            torch.testing.assert_close(
                *(tensors_of(m.decode(part)) for m in (fitted, model)), rtol=0, atol=1e-4
            )
            assert fixed_bytes(plan.before) + transient_peak(lambda z=part: fitted.decode(z)) <= budget


@slow
@pytest.mark.parametrize(("build", "size"), [(monai_unet, 80), (monai_dynunet, 56)])
def test_monai_trains_in_two_fifths_and_below_checkpointing_by_hand(build, size):
    model, x = build((16, 32, 64, 128)), torch.randn(1, 1, size, size + 8, size - 8)
    budget = share_of(0.4, model, x, train=True)
    fitted = tt.fit(model, x, budget=budget, train=True).apply(model)
    torch.testing.assert_close(trained(fitted, x), trained(model, x), rtol=1e-2, atol=1e-3)
    by_hand = copy.deepcopy(model)
    for block in by_hand.modules():
        if type(block).__name__ in ("ResidualUnit", "UnetBasicBlock"):
            block.forward = lambda x, run=block.forward: checkpoint(run, x, use_reentrant=False)
    assert real_peak(fitted, x, train=True) <= min(budget, real_peak(by_hand, x, train=True))
