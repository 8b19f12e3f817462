"""Compiles what real models launch for a named GPU, without one, and prints a line of JSON each.

    python -m tests.kernels.compile_for 86 [all]

It takes Laguna XS at Q4_K_M, and a round's gemm in every encoding. `all` adds prefill's, the
other models and the tuner's other launch shapes, whose source is the same on every card. Those
hundreds of further gemms are compiled without optimisation, which takes 40% as long.

It needs a process of its own, since a process with Triton's interpreter on cannot compile.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from cuda.bindings.nvrtc import nvrtcVersion
from triton.backends.compiler import GPUTarget

from shoal.checkpoint.shapes import draft_shapes, model_shapes
from shoal.checkpoint.spec import (
    DraftSpec,
    ExpertsSpec,
    LayerSpec,
    ModelSpec,
    Rope,
    RouterSpec,
    Scales,
)
from shoal.checkpoint.tensors import StoredTensor
from shoal.config import Settings
from shoal.distributed.communicator import Unconnected
from shoal.distributed.shards import _narrowed
from shoal.engine.runner import Runner
from shoal.engine.warmup import calibration_launches, launches
from shoal.kernels.batch import Counters, uses_decode_kernels
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kernels.exchange.mailbox import MAILBOX_BYTES, Mailboxes
from shoal.kernels.exchange.shares import add_shares
from shoal.kernels.gemm.autotune import is_large
from shoal.kernels.gemm.launch_shapes import candidates
from shoal.kernels.gemm.launcher import launch_gemm, listing
from shoal.kernels.gemm.matmul import embed
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import compile_ahead, noting
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.dflash import DFlash
from shoal.models.expert_cache import ExpertCacheConfig
from shoal.models.loader import WeightLoader
from shoal.models.target import Target
from shoal.models.tensor_parallel import SINGLE_RANK_GROUP
from shoal.progress import silent
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Matrix

META, AUTO = torch.device("meta"), Settings().attended
UNOPTIMISED = [b"--Ofast-compile=max"] if nvrtcVersion()[1:] >= (12, 9) else []
HALF, WHOLE = Rope((1.0,) * 32), Rope((1.0,) * 64)


def laguna(width, sliding_heads, dense, expert, top_k):
    experts = ExpertsSpec(256, top_k, 2.5)
    sliding = LayerSpec(sliding_heads, WHOLE, 512, expert, experts)
    layers = (LayerSpec(48, HALF, None, dense), sliding, sliding)
    target = ModelSpec("laguna", width, 100_352, 8, 128, 1e-6, 262_144, layers, True, True)
    body = replace(
        target, architecture="dflash", layers=(LayerSpec(sliding_heads, WHOLE, 512, dense),) * 2
    )
    return target, DraftSpec(body, (0, 1, 1, 2, 2), 16, 12, True)


def granite_moe():
    router = RouterSpec("softmax", bias=False, normalised=True)
    layer = LayerSpec(16, HALF, None, 512, ExpertsSpec(32, 8, 1.0, router=router, shared=False))
    scales = Scales(embedding=12.0, residual=0.22, attention=1 / 64, logits=1 / 6)
    layers = (layer,) * 2
    return ModelSpec(
        "granitemoe", 1024, 49_155, 8, 64, 1e-6, 131_072, layers, False, False, scales=scales
    )


def weights_of(spec, encoding, experts=None):
    shapes = draft_shapes(spec) if isinstance(spec, DraftSpec) else model_shapes(spec, tied=False)
    if "output" in shapes:
        shapes["output"] = (spec.vocab // spec.ranks, spec.hidden_size)
    return WeightLoader(
        {
            name: StoredTensor(shape, Encoding.F32 if len(shape) == 1 else encoding(name), ())
            for name, shape in shapes.items()
        },
        META,
        experts=experts,
        float16_sums=not isinstance(spec, DraftSpec),  # as on any GeForce card
    )


def q4_k_m(name):
    wide = name == "output" or re.match(r"blk\.[01]\.(attn_v|ffn_down)", name)
    return Encoding.F32 if "inp" in name else Encoding.Q6_K if wide else Encoding.Q4_K


def cached_q4_k_m(name):
    return q4_k_m(name)


def with_q8_0_attention(name):
    if re.match(r"blk\.2\..*exps", name):  # as in the last layers of the 96 GB file
        return Encoding.BF16
    return Encoding.F32 if "inp" in name else Encoding.Q4_K if "exps" in name else Encoding.Q8_0


def q5_k_with_f16_attention(name):
    return Encoding.F32 if "inp" in name else Encoding.F16 if "attn" in name else Encoding.Q5_K


def packed_experts(*by_layer):
    return lambda name: by_layer[int(name.split(".")[1]) - 1] if "exps" in name else Encoding.BF16


def lucebox_drafter(name):
    return (
        Encoding.Q8_0 if name == "fc" else Encoding.BF16 if "attn_gate" in name else Encoding.Q4_0
    )


CACHES = {
    cached_q4_k_m: ExpertCacheConfig(100),
    with_q8_0_attention: ExpertCacheConfig(60),
    q5_k_with_f16_attention: ExpertCacheConfig(230, exclusive=True),
}


def models():
    smollm = ModelSpec(
        "llama", 576, 49_152, 3, 64, 1e-5, 8192, (LayerSpec(9, HALF, None, 1536),) * 2, False, False
    )
    xs, small_card = laguna(2048, 64, 8192, 512, 8), KVConfig(4, AUTO, True, resident_pages=128)
    yield *xs, q4_k_m, lucebox_drafter, small_card
    yield xs[0], None, cached_q4_k_m, None, KVConfig(fast_prefill=True)
    large = laguna(3072, 72, 12288, 1024, 10)
    yield *large, with_q8_0_attention, lambda _: Encoding.BF16, KVConfig(8, AUTO)
    quarter = _narrowed(large[0], 4), replace(large[1], body=_narrowed(large[1].body, 4))
    int4 = packed_experts(Encoding.INT4_G32, Encoding.INT4_G32)
    yield *quarter, int4, lambda _: Encoding.BF16, KVConfig(16, AUTO)
    yield large[0], None, packed_experts(Encoding.INT4_G32, Encoding.BF16), None, KVConfig(8, AUTO)
    yield xs[0], None, packed_experts(Encoding.INT4_G128, Encoding.INT8_G128), None, small_card
    yield granite_moe(), None, q4_k_m, None, KVConfig()
    yield smollm, None, lambda _: Encoding.BF16, None, KVConfig()
    yield xs[0], None, q5_k_with_f16_attention, None, KVConfig(16, AUTO)


def fixed_bytes(kernel, arch, options):
    """Of shared memory, which a kernel declares for itself."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(nvrtc.cubin(kernel, arch, *options))
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"SHARED:(\d+)", usage)[1])


def launch_in_every_encoding(gemms, prefill):
    """The experts' gate and up, for a round and perhaps for a turn, and the embedding."""
    gemms = [
        gemm for gemm in gemms if uses_decode_kernels(gemm.rows) or (prefill and gemm.rows == 512)
    ]
    routed = {uses_decode_kernels(g.rows): g for g in gemms if g.routing and g.first.columns > 512}
    for encoding in Encoding:
        for gemm in routed.values() if encoding.quantised else ():
            like = gemm.first
            first = Matrix.zeros(encoding, like.rows, like.columns, like.experts, META)
            launch_gemm(gemm._replace(first=replace(first, float16_sums=True)))
        embed(Matrix.zeros(encoding, 16, 2048, 1, META), torch.zeros(1, dtype=torch.int32))


def launch_sums():
    """Of Laguna S on four cards, by every route."""
    words, stream = torch.zeros(2, dtype=torch.int32), torch.empty(8, 3072, device=META)
    block, norm = torch.empty(MAILBOX_BYTES, dtype=torch.uint8), (stream[0], 1e-6, Counters(META))
    mailboxes = Mailboxes([block] * 4, 0, (words, words.numpy()), 0)
    add_shares(stream, stream.expand(4, -1, -1).bfloat16(), *norm)
    for two_step in (False, True):
        mailboxes.add_onto(stream, stream, *norm, two_step)
        mailboxes.total(stream, two_step)


def all_launches(everything):
    noted, gemms = [], []
    for spec, draft, encoding, draft_encoding, policy in islice(
        models(), None if everything else 2
    ):
        group = Unconnected(spec.ranks) if spec.ranks > 1 else SINGLE_RANK_GROUP
        experts = CACHES.get(encoding)
        target = Target(CudaBackend(), weights_of(spec, encoding, experts), spec, group)
        drafter = draft and DFlash(target, weights_of(draft, draft_encoding), draft)
        capacity = CacheConfig(4, spec.max_context, spec.max_context // 64, 4096, 0, policy)
        runner = Runner(target, drafter, capacity, META)
        with listing() as listed:
            noted += launches(runner)
        if everything and not gemms:
            noted += calibration_launches(runner)
        gemms = gemms or listed
    shapes = {}
    for gemm in gemms:
        shapes.setdefault(gemm.problem(), gemm)
    with noting() as others:
        launch_in_every_encoding(gemms, prefill=everything)
        launch_sums()
        for problem, gemm in shapes.items():
            for shape in candidates(problem) if everything and is_large(gemm) else ():
                launch_gemm(gemm, shape)
    return noted + others


def main(arch, everything):
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(card)
    usual = all_launches(everything=False)
    noted = all_launches(everything=True) if everything else usual
    cuda = [each for each in noted if isinstance(each.kernel, nvrtc.Kernel)]
    in_triton = [each for each in noted if not isinstance(each.kernel, nvrtc.Kernel)]
    for kernel in compile_ahead(in_triton, silent):
        print(json.dumps({"kernel": kernel.name, "shared_bytes": kernel.metadata.shared}))

    kernels = {each.kernel for each in cuda}
    further = {k for k in kernels if k.name.endswith("_gemm")} - {each.kernel for each in usual}
    with ThreadPoolExecutor(min(16, os.cpu_count())) as pool:
        sizes = pool.map(lambda k: fixed_bytes(k, arch, UNOPTIMISED * (k in further)), kernels)
        fixed = dict(zip(kernels, sizes, strict=True))
    for kernel, asked in {(e.kernel, e.options.get("shared_bytes", 0)) for e in cuda}:
        print(json.dumps({"kernel": kernel.name, "shared_bytes": asked + fixed[kernel]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), "all" in sys.argv)
