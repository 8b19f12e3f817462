"""What is planned from the headers fits, and what does not fit is refused with what would."""

import platform
import re
from types import SimpleNamespace

import pynvml
import pytest
import torch

from shoal.config import Settings
from shoal.engine import device as machine
from shoal.engine import startup
from shoal.engine.plan import plan_memory, shortfall, with_host_cache
from shoal.engine.sizes import CUDA_CONTEXT_BYTES
from shoal.errors import ShoalError
from shoal.kv import pinned
from shoal.models.opening import open_drafter, open_model
from shoal.quant.encoding import Encoding
from shoal.synthetic.laguna import xs_files
from shoal.synthetic.writer import write_gguf_header
from tests.engine.support import started

GIB = 2**30
NO_CACHE = {"expert_cache": "1024GiB"}  # holds every expert, so that only the KV can give way
XS_KV_BYTES = 10 * 2 * 8 * 128 * 2  # a token's: full layers, K and V, heads, channels, bfloat16
XS_VALUE_BYTES = 4096 * 80 * (64 * 64 + 64 * 2)  # at 4 bits: pages, heads, levels and scales


@pytest.fixture(scope="module")
def xs(tmp_path_factory):
    """The full-size Q4_K_M model and a BF16 drafter, as sparse files that hold only headers."""
    files = xs_files(tmp_path_factory.mktemp("xs"), draft_type="bf16")
    for path, (metadata, tensors) in files.items():
        write_gguf_header(path, metadata(), tensors)
    model_path, drafter_path = files
    model = open_model(model_path)
    yield model, open_drafter(drafter_path, model.spec)
    for path in files:
        path.unlink()


def plan_for(xs, gib, **settings):
    plan = plan_memory(*xs, Settings(**settings), gpu=True, budget=int(gib * GIB))
    assert plan.nbytes <= gib * GIB
    return plan


def test_a_large_card_holds_the_whole_context_and_the_drafter_as_stored(xs):
    plan = plan_for(xs, 78)
    assert (plan.capacity.context, plan.shrink_drafter_to) == (262_144, None)
    assert plan.parts["KV pool"] == 4 * 262_144 * XS_KV_BYTES
    for part, checkpoint in zip(("weights", "drafter"), xs, strict=True):
        stored = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        assert stored <= plan.parts[part] <= 1.03 * stored


def test_a_24_gb_card_holds_the_whole_context_at_4_bits_once_the_embedding_is_in_ram(xs):
    plan = plan_for(xs, 23.5)
    assert (plan.capacity.context, plan.shrink_drafter_to) == (262_144, Encoding.Q4_0)
    assert plan.approximations == ["4-bit KV", "the best 8,192 tokens past 32,768"]
    assert plan.parts["key index"] == 4096 * 80 * (64 * 64 + 64 * 2 + 128 * 2)
    assert plan.paged_bytes == xs[0].tensors["token_embd"].nbytes
    assert plan.parts["KV pool"] == XS_VALUE_BYTES


def test_a_smaller_card_gives_what_is_left_to_the_pool(xs):
    plan = plan_for(xs, 23.25)
    assert plan.paged_bytes == XS_VALUE_BYTES + xs[0].tensors["token_embd"].nbytes
    assert plan.parts["KV pool"] > 0.8 * XS_VALUE_BYTES
    assert 23.25 * GIB - plan.nbytes < 1.01 * XS_VALUE_BYTES / 4096


def test_the_drafter_and_the_bits_give_way_only_as_far_as_the_context_needs(xs):
    plans = [plan_for(xs, 23.5, context=tokens) for tokens in ("8k", "80k", "160k", "256k")]
    assert [plan.capacity.kv.bits for plan in plans] == [16, 8, 4, 4]
    encodings = [plan.shrink_drafter_to for plan in plans]
    assert (encodings[0], encodings[-1]) == (None, Encoding.Q4_0)
    assert plan_for(xs, 23.5, context="200k").shrink_drafter_to is Encoding.Q8_0
    assert plans[0].approximations == [] and plans[0].paged_bytes == 0
    assert [plan.capacity.kv.resident_pages for plan in plans] == [None] * 4


@pytest.mark.parametrize("context", ["48k", "56k", "80k", "88k"])
def test_the_bits_depend_on_nothing_that_must_not_change_the_answer(xs, context):
    def bits(drafter=xs[1], gib=23.5, **settings):
        settings, card = Settings(context=context, **settings), int(23.5 * GIB)
        plan = plan_memory(xs[0], drafter, settings, gpu=True, budget=int(gib * GIB), card=card)
        return plan.capacity.kv.bits

    assert bits() == bits(None) == bits(gib=22.5) == bits(max_concurrent=9) == bits(kv_pool="8k")


def test_a_small_pool_fits_a_smaller_card_and_needs_pinned_ram(xs):
    plan = plan_for(xs, 22.5, kv_pool=8192)
    assert plan.parts["KV pool"] * 32 == XS_VALUE_BYTES
    assert with_host_cache(plan, Settings(), 9 * GIB).capacity.host_bytes < 2 * GIB
    with pytest.raises(ShoalError, match=r"1\.40 GiB of pinned RAM, and 1\.00.*--context 8192"):
        with_host_cache(plan, Settings(), 9 * GIB, pinnable=GIB)


@pytest.mark.parametrize("settings", [{}, {"kv_bits": 16, "kv_pool": "8k"}])
def test_a_context_that_does_not_fit_is_refused_with_the_longest_that_does(xs, settings):
    def plan(**more):
        chosen, card = Settings(**NO_CACHE | settings | more), int(23.7 * GIB)
        return plan_memory(*xs, chosen, gpu=True, budget=int(21.9 * GIB), card=card)

    with pytest.raises(ShoalError, match=r"262,144 tokens needs 22\.\d\d GiB.*21\.90") as caught:
        plan(context="256k")
    longest, bits = re.search(
        r"use --context (\d+)(?: --kv-bits (\d+))?", str(caught.value)
    ).groups()
    assert plan(context=longest, kv_bits=bits or 16).capacity.context == int(longest)
    with pytest.raises(ShoalError):
        plan(context=int(longest) + 1, kv_bits=bits or 16)


def test_a_pool_that_does_not_fit_is_refused_with_the_largest_that_does(xs):
    largest = plan_for(xs, 23.25).capacity.kv.resident_pages * 64
    with pytest.raises(ShoalError, match=f"Use --kv-pool {largest},"):
        plan_for(xs, 23.25, kv_pool="256k", **NO_CACHE)
    assert plan_for(xs, 23.25, kv_pool=largest).capacity.context == 262_144


def test_a_budget_is_reported_in_the_whole_pages_that_are_read(xs):
    assert plan_for(xs, 78, attend=300).approximations == ["the best 256 tokens past 256"]


def test_weights_that_do_not_fit_are_refused_with_the_remedy(xs):
    with pytest.raises(ShoalError, match=r"16\.00 GiB is available.*choose a smaller model"):
        plan_for(xs, 16, **NO_CACHE)


def sharing(xs, gib, ram_gib=32, card_gib=None, **settings):
    card, budget = (int(each * GIB) for each in (card_gib or gib, gib))
    plan = plan_memory(
        *xs, Settings(**settings), gpu=True, budget=budget, card=card, ram=int(ram_gib * GIB)
    )
    assert budget - 0.1 * GIB < plan.nbytes <= budget and plan.pinned_bytes < ram_gib * GIB
    return plan


@pytest.mark.parametrize(
    ("gib", "context", "least_share"),
    [(7.5, 65_536, 0.15), (11.5, 131_072, 0.35), (15.5, 262_144, 0.55), (19.5, 262_144, 0.78)],
)
def test_a_small_card_is_shared_between_experts_and_kv(xs, gib, context, least_share):
    plan = sharing(xs, gib)
    assert plan.capacity.context >= context and plan.held_tokens >= 32_768
    assert least_share < plan.resident_share < 1
    stored = sum(t.nbytes for name, t in xs[0].tensors.items() if name.endswith("_exps"))
    assert stored <= plan.expert_ram_bytes < 1.01 * stored
    assert plan.parts["expert cache"] == pytest.approx(plan.resident_share * stored, rel=0.01)


def test_other_programs_cost_experts_and_not_the_context_or_the_bits(xs):
    idle, busy = sharing(xs, 11.5), sharing(xs, 9.5, card_gib=11.5)
    assert (busy.capacity.context, busy.capacity.kv.bits) == (idle.capacity.context, 4)
    assert busy.resident_share < idle.resident_share


def test_with_little_ram_it_holds_only_the_experts_that_the_card_lacks(xs):
    ample, short = sharing(xs, 15.5), sharing(xs, 15.5, ram_gib=14)
    assert short.experts == ample.experts._replace(exclusive=True) != ample.experts
    absent = (1 - short.resident_share) * ample.expert_ram_bytes
    assert short.expert_ram_bytes == pytest.approx(absent, rel=0.01)


def test_too_little_ram_is_refused_with_the_size_of_a_file_that_would_fit(xs):
    with pytest.raises(ShoalError, match=r"pinned RAM, and 3\.0 GiB.*at most 17\.\d GB"):
        sharing(xs, 15.5, ram_gib=4)


def test_the_users_size_is_kept_and_the_kv_takes_the_rest(xs):
    plan = plan_for(xs, 15.5, expert_cache="6GiB")
    assert 5.9 * GIB < plan.parts["expert cache"] <= 6 * GIB
    assert plan.held_tokens == 262_144
    assert plan_for(xs, 15.5, expert_cache=0).resident_share == 0


def test_a_context_beyond_the_models_is_refused(xs):
    with pytest.raises(ShoalError, match="made for at most 262,144"):
        plan_for(xs, 200, context=262_145)


def test_too_little_memory_is_found_before_anything_is_loaded(model, device, monkeypatch):
    monkeypatch.setattr(startup, "free_bytes", lambda _: 2**20)
    monkeypatch.delattr(startup, "load")
    with pytest.raises(ShoalError, match="Free some memory"), started(model, device):
        pass


def test_a_gpu_holds_no_more_than_was_planned(model, drafter, device, record_property):
    if device == "cpu":
        pytest.skip("only a GPU counts its allocations")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with started(model, device, draft=drafter, context=4352) as engine:
        parts = engine.memory()
        peak = torch.cuda.max_memory_allocated() - before
    record_property("memory", f"{peak} bytes at the peak; planned {parts}")
    assert peak <= sum(parts.values()) - parts["runtime"]


RTX_3090_BYTES = 24_253 * 2**20  # what CUDA can use of its 24,576 MiB
ON_CPU = {"gpu": False, "budget": 32 * GIB}


class PlannedError(Exception):
    """Stops start-up where it would begin to load."""


@pytest.fixture
def start_on_a_3090(xs, monkeypatch):
    """The plan that start-up would load, with stand-ins for CUDA, NVML and the driver's pinning."""

    def load(checkpoint, drafter, plan, *_):
        raise PlannedError(plan)

    def start(desktop_gb, *, wsl=False, pins=64 * GIB, **settings):
        def pin(nbytes, _):
            if nbytes > pins:
                raise ShoalError("refused")

        idle = RTX_3090_BYTES - CUDA_CONTEXT_BYTES
        free = idle - int(desktop_gb * 1e9)
        stand_ins = {
            (torch.cuda, "mem_get_info"): (idle if wsl else free, RTX_3090_BYTES),
            (torch.cuda, "get_device_properties"): SimpleNamespace(uuid="0"),
            (torch.cuda, "empty_cache"): None,
            (pynvml, "nvmlInit"): None,
            (pynvml, "nvmlShutdown"): None,
            (pynvml, "nvmlDeviceGetHandleByUUID"): None,
            (pynvml, "nvmlDeviceGetMemoryInfo"): SimpleNamespace(free=free),
            (platform, "release"): "6.6.87.2-microsoft-standard-WSL2" if wsl else "6.8.0-generic",
            (startup, "choose_device"): torch.device("cuda", 0),
            (startup, "open_drafter"): xs[1],
            (startup, "cap_tensors"): None,
            (startup, "backend_for"): None,
            (startup, "pinnable_bytes"): 16 * GIB if wsl else None,
        }
        for (module, name), result in stand_ins.items():
            monkeypatch.setattr(module, name, lambda *_, result=result: result)
        monkeypatch.setattr(
            startup, "free_bytes", lambda d: machine.free_bytes(d) if d.type == "cuda" else 24 * GIB
        )
        monkeypatch.setattr(pinned, "_mapped", pin)
        monkeypatch.setattr(startup, "load", load)
        with pytest.raises(PlannedError) as caught:
            startup.start_engine(xs[0], Settings(draft="its drafter", **settings))
        plan = caught.value.args[0]
        assert plan.pinned_bytes <= pins
        assert RTX_3090_BYTES - desktop_gb * 1e9 - plan.nbytes >= (768 if wsl else 256) * 2**20
        return plan

    return start


def test_a_light_desktop_costs_no_context_and_no_warning(start_on_a_3090, caplog):
    plan = start_on_a_3090(0.3)
    assert (plan.capacity.context, caplog.text) == (262_144, "")
    assert plan.paged_bytes > GIB


@pytest.mark.parametrize("desktop_gb", [1.5, 3])
def test_a_busy_desktop_costs_a_few_experts(start_on_a_3090, caplog, desktop_gb):
    plan = start_on_a_3090(desktop_gb)
    assert (plan.capacity.context, caplog.text) == (262_144, "")
    assert plan.resident_share > 0.85 and plan.pinned_bytes < 4.5 * GIB


@pytest.mark.parametrize(
    ("desktop_gb", "loss"),
    [(1.5, "the GPU holds {held:,} tokens"), (2.7, "context is {context:,}")],
)
def test_a_desktop_that_cuts_the_pool_or_the_context_is_warned_of(
    start_on_a_3090, caplog, desktop_gb, loss
):
    plan = start_on_a_3090(desktop_gb, **NO_CACHE)
    assert loss.format(held=plan.held_tokens, context=plan.capacity.context) in caplog.text
    assert f"Other programs hold {desktop_gb * 1e9 / GIB:.1f} GiB" in caplog.text
    assert "close them (nvidia-smi lists them)" in caplog.text


@pytest.mark.parametrize(
    ("desktop_gb", "wsl", "pins"),
    [(0.3, False, GIB), (0.3, True, GIB), (1.5, True, GIB), (0.3, False, 0)],
)
def test_a_refused_pin_is_planned_around_before_the_load(start_on_a_3090, desktop_gb, wsl, pins):
    plan = start_on_a_3090(desktop_gb, wsl=wsl, pins=pins)
    assert 128 * 1024 <= plan.capacity.context < 262_144
    assert plan.capacity.kv.bits == 4


def test_a_pool_that_gives_way_to_experts_that_ram_cannot_take_is_warned_of(xs):
    card, pinnable = int(23.5 * GIB), int(1.75 * GIB)
    idle = plan_memory(*xs, Settings(), gpu=True, budget=card)
    plan = plan_memory(*xs, Settings(), gpu=True, budget=22 * GIB, card=card, pinnable=pinnable)
    assert plan.experts and plan.capacity.context == 262_144 and plan.held_tokens < 32 * 1024
    warning = shortfall(plan, idle, card - 22 * GIB, pinnable)
    assert f"the GPU holds {plan.held_tokens:,} tokens" in warning


def test_a_context_that_needs_a_refused_pin_is_refused_before_the_load(start_on_a_3090):
    with pytest.raises(ShoalError, match=r"pins only 0\.\d+ GiB.*use --context (\d+)") as caught:
        start_on_a_3090(0.3, pins=GIB, context="256k", **NO_CACHE)
    fits = int(re.search(r"use --context (\d+)", str(caught.value))[1])
    assert start_on_a_3090(0.3, pins=GIB, context=fits, kv_bits=4).capacity.context == fits


def test_on_a_cpu_the_pool_leaves_room_for_the_prefix_cache(xs):
    def plan(**settings):
        planned = plan_memory(xs[0], None, Settings(**settings), **ON_CPU)
        return with_host_cache(planned, Settings(**settings), 32 * GIB - planned.nbytes)

    spare = 32 * GIB - plan(context=1024, kv_pool=1024).nbytes
    assert plan().capacity.host_bytes >= spare // 8
    assert plan(cache_ram="4GiB").capacity.host_bytes == 4 * GIB
    longest = plan(cache_ram=0).capacity.context
    assert plan().capacity.context < longest == plan(context=longest).capacity.context
