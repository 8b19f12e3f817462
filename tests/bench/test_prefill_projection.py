from collections import Counter
from dataclasses import replace

import pytest

from shoal.bench import rtx3090
from shoal.bench.machine_code import Code
from shoal.bench.prefill_projection import chunks, project
from shoal.bench.rtx3090 import Work, estimate, resident_blocks
from shoal.engine.runner import Runner
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.target import Target
from shoal.quant.encoding import Encoding
from tests.kernels.compile_for import AUTO, META, laguna, weights_of

SLOW, QUICK = "HMMA.16816.F32 R0, R4, R8, R0", "HMMA.16816.F16 R0, R4, R8, R0"


def assembled(*lines, registers=128):
    """A listing as cuobjdump prints it. A line that ends with a colon is a label."""
    labels, body = {}, []
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = hex(16 * len(body))
        else:
            body.append(line)
    text = "".join(f"/*{16 * i:04x}*/ {line.format(**labels)} ;\n" for i, line in enumerate(body))
    return Code(f"REG:{registers} STACK:0 SHARED:0\n{text}")


def looping(*body, blocks=82, threads=256, shared_bytes=0, nbytes=0):
    code = assembled("top:", *body, "@P0 BRA {top}", "EXIT")
    return estimate(Work(code, threads, shared_bytes, [((code.loops[0], 1e6),)] * blocks, nbytes))


def test_a_loop_is_counted_by_its_longer_way_and_apart_from_its_alternatives():
    code = assembled(
        "@!PT LDS RZ, [RZ]", "@P0 BRA {second}",
        "first:", SLOW, "@P1 BRA {skip}", "MUFU.EX2 R1, R1", "LDSM.16.M88.4 R4, [R2]", "skip:",
        "@P0 CALL.REL.NOINC {out}", "BRA {first}", "out:", "BRA {end}",
        "second:", QUICK, "@P0 BRA {second}",
        "end:", "FMNMX R1, R1, R2, PT", "EXIT",
    )  # fmt: skip
    first, second = code.loops
    assert code.turn(first) == Counter(issue=6, operations=4096, tensor=32, special=8, shared=16)
    assert code.around(second) == Counter(issue=4, shared=4, integer=2)
    assert code.around(first)["tensor"] == 0


@pytest.mark.parametrize(
    ("instruction", "rated"),
    [(SLOW, 71), (QUICK, 142), ("HMMA.1688.F32.TF32 R0", 35.6), ("IMMA.16832.S8.S8 R0", 284)],
)
def test_bare_matrix_instructions_reach_nvidias_rated_speeds(instruction, rated):
    result = looping(instruction)
    speed = result.operations / result.seconds / rtx3090.EFFICIENCY
    assert speed == pytest.approx(rated * 1e12, rel=0.003) and result.bound == "tensor"


def test_the_busiest_pipe_or_memory_bounds_a_kernel():
    bare, hidden = looping(SLOW), looping(SLOW, *["FFMA R1"] * 14)
    assert hidden.seconds == bare.seconds
    assert hidden.pessimistic == pytest.approx(bare.seconds * (32 + 16) / 32, rel=1e-3)
    crowded = looping(SLOW, *["MUFU.EX2 R1"] * 8)
    assert crowded.seconds == pytest.approx(2 * bare.seconds, rel=1e-3)
    starved = looping(SLOW, nbytes=840e9)
    assert starved.seconds == pytest.approx(1 / rtx3090.EFFICIENCY, rel=1e-3)
    assert (crowded.bound, starved.bound) == ("special", "memory")


def test_blocks_run_in_waves_as_many_as_fit():
    assert looping(SLOW, blocks=83).seconds == pytest.approx(2 * looping(SLOW).seconds, rel=1e-3)
    fits = [
        resident_blocks(assembled("EXIT", registers=registers), 128, kb * 1024)
        for registers, kb in ((255, 0), (168, 0), (32, 0), (32, 49), (32, 50))
    ]
    assert fits == [2, 3, 12, 2, 1]
    alone = looping(SLOW, threads=128, shared_bytes=50 * 1024)
    assert alone.seconds == alone.pessimistic


def test_a_fast_prompt_ends_with_exact_chunks():
    assert [*chunks(8192, 4096, False)] == [(0, 4096, False), (4096, 8191, False)]
    assert [*chunks(32768, 4096, True)] == [*chunks(32768, 4096, False)]  # nothing is skipped yet
    assert [*chunks(40960, 4096, True)][-4:] == [
        (28672, 32768, False), (32768, 36864, True), (36864, 38848, True), (38848, 40959, False),
    ]  # fmt: skip


def test_a_chunks_blocks_do_the_models_arithmetic():
    spec, _ = laguna(2048, 48, 2048, 512, 8)
    spec = replace(spec, layers=spec.layers[:2])  # a full, dense layer; a sliding one with experts
    target = Target(CudaBackend(), weights_of(spec, lambda _: Encoding.Q4_K), spec)
    runner = Runner(target, None, CacheConfig(1, 262_144, 4096, 4096, 0, KVConfig(4, AUTO)), META)
    rows, start, pair = 4096, 131_072, 4 * 48 * 128
    attention = 2048 * (128 * (2 * 48 + 2 * 8) + 48)
    for fast, cold in ((False, start), (True, 16_384)):
        expected = {
            "Projections and routers": 2 * (2 * attention + 3 * 2048 * 2048 + 256 * 2048),
            "Experts": 2 * 9 * 3 * 2048 * 512,
            "Windows, hot pages and the chunk": pair * (512 + 9 * 64 + rows / 2),
            "Cold pages": pair * (cold - 9 * 64),
            "Scan and pick": fast * pair / 2 * start / 8,
        }
        kinds = project(runner, [(start, start + rows, fast)])
        for kind, each_row in expected.items():
            done = sum(each.operations * count for each, count in kinds.get(kind, []))
            padding = 1.25 if kind == "Experts" else 1.06
            assert rows * each_row <= done <= rows * each_row * padding, kind
