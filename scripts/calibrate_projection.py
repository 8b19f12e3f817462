"""Projects attention kernels onto an RTX 3090, beside the rates that are published for that card.

    pip install --no-deps --target FOLDER vllm-flash-attn==2.6.2 sageattention==1.0.6
    python scripts/calibrate_projection.py FOLDER

Without FOLDER it takes only attend_chunk.cu. The rates are from the charts of thu-ml/SageAttention,
for 32K tokens, heads of 128 and no mask. It needs no GPU.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal.bench import rtx3090
from shoal.bench.machine_code import Code, disassemble
from shoal.bench.prefill_projection import code_of, launches, main_loop
from shoal.bench.reports import show_table
from shoal.kernels.attention.prefill import attend_chunk
from shoal.kernels.batch import Batch, PagedKV, Queries

TOKENS, HEADS, DIM, TILE = 32_768, 4 * 32, 128, 128  # four sequences of 32 heads
# flash_fwd_kernel as an sm_86 card runs it: 128 queries, 32 keys, 4 warps, whole tiles and no mask.
_FLASH = (
    r"_Z16flash_fwd_kernelI\w*Li128ELi128ELi32ELi4E\w*half_t\w*"
    + "".join(f"Lb{flag}E" for flag in "00001100")
    + r"Ev\w*"
)

Kernel = tuple[str, int, Code, int, int, int]
"""Its name, published TFLOP/s, code, threads, shared bytes, and bytes for a key and its value."""


def ours() -> Kernel:
    pool = torch.empty(2, 8, 1, 64, DIM, dtype=torch.bfloat16, device="meta")
    words = torch.empty(1024, dtype=torch.int32, device="meta")
    queries, kv = Queries(pool.new_empty(256, 8, DIM), None), PagedKV(pool, words[None])
    noted = launches(lambda: attend_chunk(queries, kv, None, False, Batch.over(words, 256, 256)))
    kernel, _, shared_bytes, _ = next(each for each in noted if each.kernel)
    return "attend_chunk.cu", 68, code_of(kernel), kernel.threads, shared_bytes, 4 * DIM


def theirs(folder: Path) -> Iterator[Kernel]:
    (library,) = map(str, folder.glob("vllm_flash_attn*.so"))
    usage = disassemble(library, "-arch", "sm_80", code=False)
    name = re.findall(_FLASH, usage)[0]
    listing = disassemble(library, "-arch", "sm_80", "-fun", name)
    yield "FlashAttention-2", 68, Code(listing), 128, 48 * 1024, 4 * DIM

    sys.path.append(str(folder))
    from sageattention.attn_qk_int8_per_block import _attn_fwd

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 86, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(card)
    types = torch.int8, torch.int8, torch.float16, torch.float32, torch.float32, torch.float16
    strides = (32 * TOKENS * DIM, TOKENS * DIM, DIM) * 4
    sage = _attn_fwd.warmup(
        *types, *strides, TOKENS, TOKENS, 32, 1, DIM, TILE, 64, 1, num_warps=8, num_stages=4,
        grid=(1,),
    )  # fmt: skip
    yield "SageAttention 1", 134, Code.of(sage.asm["cubin"]), 256, sage.metadata.shared, 3 * DIM


def line(kernel: Kernel) -> list[str]:
    name, published, code, threads, shared_bytes, token_bytes = kernel
    loop, count, each = main_loop(code), HEADS * TOKENS // TILE, 4 * TILE * TOKENS * DIM
    steps = ((loop, each / (threads // 32) / code.turn(loop)["operations"]),)
    work = rtx3090.Work(code, threads, shared_bytes, [steps] * count, count * TOKENS * token_bytes)
    seconds, pessimistic, _, bound = rtx3090.estimate(work)
    times = rtx3090.estimate(work._replace(nbytes=0)).seconds, seconds, pessimistic
    return [name, str(published), *(f"{count * each / s / 1e12:.1f}" for s in times), bound]


if __name__ == "__main__":
    kernels = [ours(), *(theirs(Path(sys.argv[1])) if sys.argv[1:] else ())]
    heads = ["TFLOP/s", "published", "by pipes alone", "projected", "pessimistic", "bound by"]
    show_table(heads, map(line, kernels))
