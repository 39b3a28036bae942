import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import torchtailor as tt
from support.parallel import by_hand, fake_world, llama, rank_peak, tokens
from support.ranks import run_on_ranks
from support.standard import job_of, plan_for

pytestmark = pytest.mark.filterwarnings("ignore:.*(FSDP2-wrapped|deprecated)")
TRAIN = {"train": True, "optimizer": "adamw"}
slow = pytest.mark.skipif(os.environ.get("TORCHTAILOR_SLOW") != "1", reason="set TORCHTAILOR_SLOW=1")


def stack(layers=4, width=1024):
    with torch.device("meta"):
        blocks = (
            nn.Sequential(
                nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Linear(4 * width, width, bias=False)
            )
            for _ in range(layers)
        )
        return nn.Sequential(*blocks)


def rows(count, width=1024):
    return torch.empty(count, width, device="meta")


def traffic(profile):
    return {each.kind: (each.count, each.nbytes) for each in profile.communication.traffic}


BLOCK = 8 * 1024**2 * 4


@pytest.mark.parametrize(
    ("parallel", "shards", "expected"),
    [
        ("fsdp=8", 8, {"all-gather": (8, 8 * BLOCK), "reduce-scatter": (4, 4 * BLOCK)}),
        ("zero2=8", 8, {"all-gather": (4, 4 * BLOCK), "reduce-scatter": (4, 4 * BLOCK)}),
        (
            "ddp=2,zero2=8",
            8,
            {"all-gather": (4, 4 * BLOCK), "reduce-scatter": (4, 4 * BLOCK), "all-reduce": (4, BLOCK // 2)},
        ),
        ("ddp=8", 1, {"all-reduce": (5, 4 * BLOCK)}),
        ("tp=4", 4, {"all-reduce": (7, 7 * 64 * 1024 * 4)}),
    ],
)
def test_a_rank_holds_and_sends_what_its_layout_says(parallel, shards, expected):
    model = stack()
    profile = tt.estimate(model, rows(64), **TRAIN, device="h100", parallel=parallel)
    assert traffic(profile) == expected
    assert profile.memory.optimizer == 2 * 4 * BLOCK // shards
    assert (profile.step.parallel, profile.params) == (parallel, BLOCK)
    assert not dist.is_initialized()
    assert all(type(module) in (nn.Sequential, nn.Linear, nn.GELU) for module in model.modules())


def test_weights_are_gathered_in_autocasts_dtype_and_reduced_in_their_own():
    profile = tt.estimate(
        stack(), rows(64), **TRAIN, autocast=torch.bfloat16, device="h100", parallel="zero2=8"
    )
    assert traffic(profile) == {"all-gather": (4, 2 * BLOCK), "reduce-scatter": (4, 4 * BLOCK)}


@pytest.mark.parametrize("accumulate", [2, 5])
def test_ddp_sends_once_for_all_micro_batches_and_fsdp_for_each(accumulate):
    options = {**TRAIN, "accumulate": accumulate, "device": "h100"}
    ddp, fsdp = (tt.estimate(stack(), rows(64), **options, parallel=each) for each in ("ddp=8", "fsdp=8"))
    assert traffic(ddp)["all-reduce"][1] == 4 * BLOCK
    assert traffic(fsdp)["reduce-scatter"][1] == accumulate * 4 * BLOCK
    assert ddp.macs == fsdp.macs == tt.estimate(stack(), rows(64), **options).macs


@pytest.mark.parametrize("parallel", ["ddp=8", "fsdp=8"])
def test_enough_work_hides_the_collectives(parallel):
    def communication(count):
        return tt.estimate(stack(12), rows(count), **TRAIN, device="h100", parallel=parallel).communication

    idle, busy = communication(8), communication(16384)
    assert idle.exposed > busy.exposed
    assert 0.3 < busy.exposed / busy.hidden < 0.5  # NCCL's kernels take 32 of 132 multiprocessors meanwhile


def test_slower_links_and_more_nodes_take_longer():
    def seconds(parallel, **options):
        return tt.estimate(
            stack(), rows(64), **TRAIN, device="a100", parallel=parallel, **options
        ).communication.exposed

    assert seconds("fsdp=8") < seconds("fsdp=64") < seconds("fsdp=64", links={"between": (1e-5, 1e9)})


def test_nccl_has_buffers_for_each_group_and_a_file_keeps_all_that(tmp_path):
    alone, one, two = (
        tt.estimate(stack(), rows(64), **TRAIN, device="h100", parallel=each)
        for each in (None, "fsdp=8", "fsdp=4,tp=2")
    )
    assert (
        two.capacity.nccl == 2 * one.capacity.nccl == 2 * (one.capacity.context - alone.capacity.context) > 0
    )
    two.save(tmp_path / "profile.json")
    assert tt.load(tmp_path / "profile.json") == two
    assert all(
        words in str(two) for words in ("one rank of fsdp=4,tp=2", "NCCL", "is exposed", "reduce-scatter")
    )


def compare(parallel, shape, checkpoints=False, **options):
    def bare():
        model = llama()
        if checkpoints:
            model.gradient_checkpointing_enable()
        return model

    def wrapped():
        return by_hand(bare(), parallel, options.get("autocast"))

    real = rank_peak(wrapped, lambda: tokens(*shape), **options)
    step = {"kwargs": tokens(*shape), **(TRAIN if options.get("train", True) else {}), **options}
    profiles = tt.estimate(bare(), parallel=parallel, **step), tt.estimate(wrapped(), **step)
    assert [profile.memory.peak for profile in profiles] == [pytest.approx(real, rel=0.02)] * 2
    assert profiles[1].step.parallel == parallel


@pytest.mark.parametrize(
    ("parallel", "shape", "options"),
    [
        ("ddp=64", (1, 16), {"accumulate": 3}),
        ("fsdp=64", (1, 32), {"checkpoints": True, "accumulate": 2}),
        ("ddp=4,zero2=4,tp=4", (1, 16), {}),
        ("fsdp=64", (2, 32), {"train": False}),
    ],
)
def test_the_peak_is_the_allocators_on_64_ranks(parallel, shape, options):
    pytest.importorskip("transformers")
    with fake_world(64):
        compare(parallel, shape, **options)


@slow
@pytest.mark.parametrize(
    ("world", "layouts"),
    [(2, ("ddp=2", "fsdp=2", "zero2=2", "tp=2")), (4, ("ddp=4", "fsdp=4", "ddp=2,fsdp=2", "fsdp=2,tp=2"))],
)
def test_the_peak_is_the_allocators_on_gloo_ranks(world, layouts):
    shapes = (1, 16), (4, 128)
    run_on_ranks(world, {f"{each} {shape}": (compare, each, shape) for each in layouts for shape in shapes})


@pytest.mark.parametrize("parallel", ["ddp=4", "fsdp=4", "fsdp=2,tp=2"])
def test_a_wrapped_model_trains_on_after_an_estimate(parallel):
    pytest.importorskip("transformers")
    with fake_world(4, rank=1):
        model, group = by_hand(llama(2, 32), parallel), dist.group.WORLD
        model(**tokens()).loss.backward()
        with torch.no_grad():
            model(**tokens())  # which leaves FSDP's root gathered
        state = [(weight, weight.grad) for weight in model.parameters()]
        first, again = (tt.estimate(model, (), tokens(), **TRAIN, device="h100") for _ in range(2))
        assert first == again and first.communication
        assert (
            first.memory
            == tt.estimate(llama(2, 32), (), tokens(), **TRAIN, device="h100", parallel=parallel).memory
        )
        assert all(
            w is old and w.grad is grad for w, (old, grad) in zip(model.parameters(), state, strict=True)
        )
        assert dist.group.WORLD is group
        model(**tokens()).loss.backward()
        with pytest.raises(tt.TailorError, match="already"):
            tt.estimate(model, (), tokens(), parallel="fsdp=2")


def test_ddps_own_settings_count():
    pytest.importorskip("transformers")
    with fake_world(2):

        def wrapped():
            return by_hand(llama(2, 64), "ddp=2", gradient_as_bucket_view=True, bucket_cap_mb=0.1)

        profile = tt.estimate(wrapped(), (), tokens(1, 8), **TRAIN)
        assert profile.memory.peak == pytest.approx(rank_peak(wrapped, lambda: tokens(1, 8)), rel=0.02)
        assert traffic(profile)["all-reduce"][0] > 3


@pytest.mark.parametrize("parallel", ["ddp=4", "fsdp=4", "tp=2"])
def test_a_function_is_wrapped_for_the_estimate_only(parallel):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(3))
    )
    optimizer, x, untouched = torch.optim.AdamW(model.parameters()), torch.ones(8, 64), copy.deepcopy(model)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    options = {"train": True, "device": "h100", "parallel": parallel}
    profile = tt.estimate(step, x, state={"model": model, "optimizer": optimizer}, **options)
    alike = tt.estimate(model, x, optimizer="adamw", **options)
    assert traffic(profile) == traffic(alike)
    assert profile.memory.peak == pytest.approx(alike.memory.peak, rel=0.01)
    assert not isinstance(model, FSDPModule) and not optimizer.state
    assert torch.equal(model(x), untouched(x))
    assert optimizer.param_groups[0]["params"][0] is model[0][0].weight
    with pytest.raises(tt.TailorError, match="AdamW that is not in state="):
        tt.estimate(step, x, state={"model": model}, **options)


def test_the_steps_own_collectives_are_priced_and_counts_are_known():
    class Contrastive(nn.Linear):
        def forward(self, x):
            own, count = super().forward(x), torch.tensor(len(x))
            dist.all_reduce(count)
            everyones = own.new_empty(int(count), own.shape[1])
            dist.all_gather(list(everyones.chunk(dist.get_world_size())), own.detach())
            return own @ everyones.T

    profile = tt.estimate(Contrastive(16, 32), torch.ones(4, 16), parallel="ddp=8")
    assert profile.modules[""].output_shapes == ((4, 32),)
    assert traffic(profile) == {"all-reduce": (1, 8), "all-gather": (1, 32 * 32 * 4)}


@pytest.mark.parametrize("parallel", ["ddp=2", "tp=2"])
def test_a_function_may_average_its_loss_over_the_ranks(parallel):
    model = stack(2, 8)

    def step(x):
        loss = model(x).sum()
        loss.backward()
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)

    own = tt.estimate(step, rows(4, 8), state={"model": model}, train=True, parallel=parallel)
    plain = tt.estimate(model, rows(4, 8), train=True, parallel=parallel)
    assert traffic(own)["all-reduce"][1] == traffic(plain)["all-reduce"][1] + 4


def test_unused_weights_scalars_and_shared_weights():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
            self.blocks[2].weight, self.gain = self.blocks[1].weight, nn.Parameter(torch.tensor(1.0))
            self.norm = nn.SyncBatchNorm(32)

        def forward(self, x):
            return self.gain * self.norm(self.blocks[2](self.blocks[1](self.blocks[0](x))))

    ddp, fsdp = (
        tt.estimate(Odd(), torch.ones(4, 32), **TRAIN, parallel=each) for each in ("ddp=2", "fsdp=2")
    )
    assert any("find_unused_parameters" in each for each in ddp.assumptions)
    assert fsdp.memory.peak < ddp.memory.peak


@pytest.mark.parametrize("parallel", ["ddp=2", "fsdp=2", "tp=2", "fsdp=2,tp=2"])
def test_lora_sends_only_the_adapters_gradients(parallel):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(2, 64), peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    plain = tt.estimate(model, (), tokens(), **TRAIN)
    profile = tt.estimate(model, (), tokens(), **TRAIN, parallel=parallel)
    assert profile.trainable_params == plain.trainable_params
    assert profile.macs.total == pytest.approx(plain.macs.total / (1 + ("tp" in parallel)), rel=0.02)
    if "tp" not in parallel:
        assert (
            traffic(profile)["all-reduce" if "ddp" in parallel else "reduce-scatter"][1]
            == 4 * plain.trainable_params
        )


@pytest.mark.parametrize(
    ("parallel", "words"),
    [
        (8, "must be text"),
        ("fsdp", "degrees of at least 1"),
        ("fsdp=0", "degrees of at least 1"),
        ("fdsp=2", "Did you mean 'fsdp'"),
        ("pp=2", "Pipeline parallelism is not supported"),
        ("tp=2,tp=4", "twice"),
        ("fsdp=2,zero2=2", "one of them"),
        ("ddp=99999,fsdp=99999", "the most is"),
        ("tp=3", "nothing to cut"),
    ],
)
def test_bad_layouts(parallel, words):
    with pytest.raises(tt.TailorError, match=words):
        tt.estimate(stack(), rows(4), parallel=parallel)
    assert not dist.is_initialized()


def test_generate_ends_when_every_rank_says_that_it_has():
    pytest.importorskip("transformers")
    model, ids = llama(1, 32).eval(), tokens(1, 4)["input_ids"]

    def generate(ids):
        return model.generate(ids, max_new_tokens=3, synced_gpus=True)

    profile = tt.estimate(generate, ids, state={"model": model}, parallel="fsdp=2")
    assert traffic(profile)["all-reduce"] == (4, 16)


def test_batch_norms_weights_keep_the_dtype_of_its_statistics():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))
    profile = tt.estimate(model, torch.ones(4, 8), **TRAIN, autocast=torch.bfloat16, parallel="zero2=2")
    assert traffic(profile)["all-gather"] == (2, 2 * 64 + 4 * 16)


def test_a_weight_that_a_tp_plan_leaves_among_cut_layers_keeps_them_whole():
    pytest.importorskip("transformers")
    model, inputs = job_of("phi")
    styles = plan_for("tp=2", model, inputs).styles
    assert "model.layers.0.mlp.fc1" in styles and not any("self_attn" in name for name in styles)


class Attention(nn.ModuleList):
    def forward(self, x):
        heads = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in list(self)[:3])
        return self[3](nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("device", ["cpu", "a100"])
def test_attention_without_a_tp_plan_is_cut_by_heads(device):
    model, x = Attention(nn.Linear(64, 64) for _ in range(4)), torch.ones(2, 16, 64)
    whole, cut = (tt.estimate(model, x, train=True, device=device, parallel=each) for each in (None, "tp=2"))
    assert 2 * cut.macs.total == whole.macs.total and traffic(cut) == {"all-reduce": (1, x.nbytes)}


def test_what_cannot_run_names_its_remedy():
    transformers = pytest.importorskip("transformers")
    with pytest.raises(tt.TailorError, match="torchao"):
        tt.estimate(stack(2, 8), rows(4, 8), train=True, optimizer=transformers.Adafactor, parallel="fsdp=2")
    strided = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    with pytest.raises(tt.TailorError, match="channels_last"):
        tt.estimate(strided, torch.ones(1, 4, 8, 8), parallel="fsdp=2")
    with pytest.raises(tt.TailorError, match="sparse=False"):
        tt.estimate(nn.Embedding(9, 8, sparse=True), torch.arange(4), train=True, parallel="ddp=2")
    with pytest.raises(tt.TailorError, match="parallel="):
        tt.estimate(stack(), rows(4), links={"node_size": 4})


@pytest.mark.parametrize("parallel", ["ddp=4", "fsdp=4"])
def test_a_trainer(parallel, tmp_path):
    from support import trainers

    trainer = trainers.plain(
        tmp_path, trainers.llama(1), gradient_accumulation_steps=2, per_device_train_batch_size=2
    )
    alone, profile = (tt.estimate(trainer, device="a100", parallel=each) for each in (None, parallel))
    assert profile.macs == alone.macs and profile.communication
    assert profile.memory.optimizer == pytest.approx(
        alone.memory.optimizer / (4 if "fsdp" in parallel else 1), rel=0.05
    )


def test_a_trainer_under_fsdp_is_as_accelerate_prepares_it(tmp_path):
    from support import trainers

    def estimate(**settings):
        model = trainers.llama(6, hidden_size=256, intermediate_size=1024).bfloat16()
        settings |= {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 1, "bf16": True}
        profile = tt.estimate(trainers.plain(tmp_path, model, **settings), device="a100", parallel="fsdp=16")
        assert model.dtype == torch.bfloat16
        return profile

    usual = estimate()
    synced = estimate(accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": True}})
    in_16_bits = 2 * usual.params
    assert traffic(usual)["reduce-scatter"] == (7, pytest.approx(in_16_bits, rel=0.01))
    assert traffic(synced)["reduce-scatter"] == (21, pytest.approx(3 * in_16_bits, rel=0.01))
    assert usual.memory.optimizer == pytest.approx(4 * in_16_bits / 16, rel=0.05)
    # All gradients stay whole, in place of their float32 shards and those of two layers on their way.
    assert 1 - 2 / 16 - 2 / 6 < (usual.memory.peak - synced.memory.peak) / in_16_bits < 1
