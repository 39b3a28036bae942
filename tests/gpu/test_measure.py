import copy
import statistics
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from support.cli import run_cli
from support.gpu import empty_gpu, gpu_step, needs_gpu
from support.watching import Function, macs_by_module, process_state, sleeper
from support.zoo import ZOO

pytestmark = needs_gpu
ADAMW = {"train": True, "optimizer": torch.optim.AdamW}


def on_gpu(name):
    model, args, kwargs = ZOO[name]()
    return (
        model.cuda(),
        tuple(arg.cuda() for arg in args),
        {key: value.cuda() for key, value in kwargs.items()},
    )


def wide(rows=8192):
    """The first layer does four times the work of the second, and both keep a GPU busy."""
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 1024)).cuda()
    return model, torch.randn(rows, 4096, device="cuda")


@pytest.mark.parametrize(
    "step", [{}, ADAMW, {**ADAMW, "autocast": torch.bfloat16}], ids=["inference", "adamw", "autocast"]
)
@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet50", "lstm", "transformer_encoder"])
def test_counts_equal_the_estimates_and_the_peak_the_allocators(name, step):
    empty_gpu()
    others = torch.cuda.memory_allocated()
    model, args, kwargs = on_gpu(name)
    measured = tt.measure(model, args, kwargs, repeat=1, **step)
    assert macs_by_module(measured) == macs_by_module(tt.estimate(model, args, kwargs, **step))
    assert measured.uncounted == ()
    run = gpu_step(model, args, kwargs, **step)
    run()
    torch.cuda.reset_peak_memory_stats()
    run()
    assert measured.memory.peak == pytest.approx(torch.cuda.max_memory_allocated() - others, rel=0.005)


def test_a_profilers_peak_is_the_allocators_and_other_tensors_are_not_measures():
    model, x = wide(1024)
    alone = tt.measure(model, x, train=True).memory.peak
    ballast = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    assert tt.measure(model, x, train=True).memory.peak == pytest.approx(alone, rel=0.005)
    with tt.Profiler(model) as profiler:
        model(x).sum().backward()
    memory = profiler.profile.memory
    assert memory.peak == torch.cuda.max_memory_allocated() > ballast.nbytes
    assert memory.reserved == torch.cuda.max_memory_reserved()


def test_latency_follows_the_gpu_without_waiting_for_it(monkeypatch):
    model, x = wide()
    run, waits, wait = gpu_step(model, (x,), train=True), [], torch.cuda.synchronize
    times = []
    for _ in range(6):
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    assert tt.measure(model, x, train=True).seconds.total == pytest.approx(statistics.median(times), rel=0.1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *device: (waits.append(1), wait(*device)))
    with tt.Profiler(model) as profiler:
        for _ in range(5):
            run()
    profile = profiler.profile
    assert len(waits) == 1
    assert profile.seconds.total == pytest.approx(5 * statistics.median(times), rel=0.15)
    assert 3 < profile.modules["0"].seconds.forward / profile.modules["1"].seconds.forward < 5
    assert 1.5 < profile.modules["1"].seconds.backward / profile.modules["1"].seconds.forward < 2.7
    assert (
        profile.peak_flops is None
        or 0.3 < profile.flops.total / profile.seconds.total / profile.peak_flops < 1
    )


def test_a_module_that_sleeps():
    model = nn.Sequential(nn.Linear(6, 6), sleeper(0.02, 0.03)).cuda()
    seconds = tt.measure(model, torch.ones(4, 6, device="cuda"), train=True).modules["1"].seconds
    assert (seconds.forward, seconds.backward) == pytest.approx((0.02, 0.03), rel=0.2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_finds_its_module(reentrant):
    model = Function(
        lambda self, x: checkpoint(self.block, self.first(x), use_reentrant=reentrant),
        first=nn.Linear(6, 6),
        block=nn.Sequential(nn.Linear(6, 6), nn.Tanh()),
    ).cuda()
    before = process_state()
    with tt.Profiler(model) as profiler:
        for _ in range(3):
            model(torch.ones(4, 6, device="cuda")).sum().backward()
            profiler.step()
    assert [profiler.profile.modules[name].macs.backward for name in ("first", "block.0")] == [144, 432]
    assert process_state() == before


def test_results_and_draws_are_identical_and_measure_puts_them_back():
    layers = nn.Linear(64, 64), nn.RMSNorm(64), nn.Dropout(), nn.TransformerEncoderLayer(64, 4, 64)
    original, x = nn.Sequential(*layers).cuda(), torch.randn(16, 4, 64, device="cuda")

    def outcome(model, window):
        torch.manual_seed(1)
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters(), fused=True),
            torch.amp.GradScaler(init_scale=4),
        )
        with window:
            for _ in range(2):
                with torch.autocast("cuda"):
                    loss = model(x).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            with torch.inference_mode():
                output = model(x)
        return [loss, output, torch.rand(3, device="cuda"), *model.parameters()]

    watched, draws = copy.deepcopy(original), torch.cuda.get_rng_state()
    tt.measure(watched, x, **ADAMW)
    assert torch.equal(draws, torch.cuda.get_rng_state())
    found = outcome(watched, tt.Profiler(watched))
    assert all(map(torch.equal, outcome(original, torch.enable_grad()), found))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model(backend):
    torch.compiler.reset()
    model, x = wide(2048)
    compiled = torch.compile(model.append(nn.GELU()), backend=backend)
    with tt.Profiler(compiled) as profiler:
        compiled(x).sum().backward()
        profiler.reset()
        compiled(x).sum().backward()
    profile, eager = profiler.profile, tt.measure(model, x, train=True)
    assert profile.macs == eager.macs
    assert profile.seconds.backward == pytest.approx(eager.seconds.backward, rel=0.5)


def test_the_command_and_its_refusal():
    outcome = run_cli("measure", "torchvision:resnet18", "--device", "cuda", "--batch", 8, "--train")
    assert (outcome.code, "Estimated" in outcome.out) == (0, True), outcome.err
    assert run_cli("measure", "torchvision:resnet18", "--device", "cuda", "--batch", 10**5).code == 1
