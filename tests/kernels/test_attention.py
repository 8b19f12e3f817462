import pytest
import torch

from shoal.kernels.attention import prefill
from shoal.kernels.batch import KVProjection, PagedKV, Queries, RawQKV, Ring
from shoal.kernels.runtime.launch import noting
from shoal.quant.encoding import Encoding
from tests.conftest import needs_gpu
from tests.kernels.support import (
    DEVICE,
    GPU,
    activations,
    assert_near,
    batch_of,
    cuda,
    matrix_and_weights,
    randn,
    reference,
)

BFLOAT16 = 8e-3 if GPU else 2e-2  # the interpreter truncates where a GPU rounds


def paged(kv_heads, dim, width):
    """Two slots whose pages lie in a shuffled order."""
    table = torch.randperm(2 * width).view(2, width).int().to(DEVICE)
    return PagedKV(randn(2, kv_heads, 2 * width, 64, dim).bfloat16(), table)


@pytest.mark.parametrize(
    ("heads", "dim", "rotated", "interleaved", "laguna"),
    [
        (6, 128, 64, False, True),
        (9, 64, 64, True, False),
        (4, 80, 80, False, True),
        (0, 128, 128, False, True),
    ],
)
def test_rope_writes_the_reference_queries_gates_and_cache(
    heads, dim, rotated, interleaved, laguna
):
    batch = batch_of((1, 62, 4), (0, 260_000, 1), dead=1)
    outputs = (heads + 2) * dim + laguna * heads
    projected, gains = 4 * randn(6, 3, outputs), randn(2, dim) if laguna else None
    frequencies = (1e4 ** -torch.linspace(0, 1, rotated // 2)).to(DEVICE)
    before = paged(1, dim, 3)

    def run(ops):
        kv = before._replace(pool=before.pool.to(ops.kv_type, copy=True))
        turns = ops.rope_cos_sin(batch.positions, frequencies, 1.3, interleaved, dim)
        return ops.rope(
            RawQKV(projected, heads, gains, 1e-6, turns, 1.0 if laguna else 0.125), batch, kv
        ), kv.pool.flatten(0, 3)

    (actual, pool), (expected, expected_pool) = run(cuda), run(reference)
    assert (expected_pool != before.pool.flatten(0, 3)).any(1).sum() == 2 * 5
    assert_near(pool, expected_pool, BFLOAT16)
    if heads:
        assert_near(actual.heads, expected.heads, BFLOAT16)
        torch.testing.assert_close(actual.gates, expected.gates, rtol=5e-4, atol=0)


@pytest.mark.parametrize(
    ("encodings", "rows", "launches"),
    [
        ([Encoding.Q4_0] * 3, 1, 2),
        ([Encoding.Q4_0, Encoding.Q8_0, Encoding.Q4_0], 9, 3),
        ([Encoding.Q4_0] * 9, 1, 4),  # more than one launch's arguments can hold
    ],
)
def test_layers_written_together_get_the_bits_of_each_alone(encodings, rows, launches):
    batch, frequencies = batch_of((1, 60, rows)), torch.linspace(1, 0.01, 32).to(DEVICE)
    turns = cuda.rope_cos_sin(batch.positions, frequencies, 1.0, False, 64)
    layers = [
        KVProjection(
            [matrix_and_weights(encoding, 128, 512, seed=i)[0]], activations(randn(rows, 512)),
            randn(2, 64), 1e-6, turns, paged(1, 64, 2),
        )
        for i, encoding in enumerate(encodings)
    ]  # fmt: skip

    def copy(layer, dtype):
        return layer._replace(kv=layer.kv._replace(pool=layer.kv.pool.to(dtype, copy=True)))

    alone, exact = ([copy(each, t) for each in layers] for t in (torch.bfloat16, torch.float32))
    with noting() as noted:
        cuda.write_kv(layers, batch)
    assert len(noted) == launches
    cuda.write_kv(layers, batch)
    reference.write_kv(exact, batch)
    for layer, own, expected in zip(layers, alone, exact, strict=True):
        cuda.rope(own.raw(cuda.matmul(own.weights, own.x)), batch, own.kv)
        assert torch.equal(layer.kv.pool, own.kv.pool)
        assert_near(layer.kv.pool.flatten(0, 3), expected.kv.pool.flatten(0, 3), BFLOAT16)


@pytest.mark.parametrize(
    ("group", "dim", "window", "causal", "width", "spans"),
    [
        (6, 128, None, True, 40, [(1, 2300, 2), (0, 0, 12)]),
        (9, 128, 512, True, 9, [(0, 1020, 9), (1, 70, 1)]),
        (3, 64, None, False, 3, [(0, 60, 16)]),
        (2, 80, 32, False, 2, [(1, 120, 16)]),
        (8, 128, 100, True, 7, [(1, 192, 140)]),
        (3, 64, None, True, 4, [(0, 64, 131)]),
    ],
)
def test_attention_matches_its_reference(group, dim, window, causal, width, spans):
    batch, kv = batch_of(*spans, dead=int(spans[0][2] < 64), empty_spans=1), paged(2, dim, width)
    kv.pool[1, :, :, 5, 0] = 1e6
    gates = randn(batch.rows, 2 * group).exp() if dim > 64 else None
    queries = Queries(randn(batch.rows, 2 * group, dim).bfloat16(), gates)
    actual, expected = (
        ops.attend(queries, kv, window, causal, batch).values().unflatten(1, (-1, dim))
        for ops in (cuda, reference)
    )
    assert_near(actual[..., 0], expected[..., 0], BFLOAT16)
    assert_near(actual[..., 1:], expected[..., 1:], BFLOAT16)


@pytest.mark.parametrize(
    ("group", "dim", "window", "position"),
    [(8, 128, 512, 1087), (9, 64, 100, 3), (1, 80, None, 70)],
)
def test_a_single_rows_one_kernel_has_the_bits_of_the_three_for_more_rows(
    group, dim, window, position
):
    sums, gains, before = (
        randn(2, 1, (2 * group + 4) * dim + 2 * group),
        randn(2, dim),
        paged(2, dim, 10),
    )
    frequencies = (1e4 ** -torch.linspace(0, 1, dim // 2)).to(DEVICE)

    def run(ops, rows):
        kv = before._replace(pool=before.pool.to(ops.kv_type, copy=True))
        batch = batch_of((1, position, 1), dead=rows - 1)
        turns = ops.rope_cos_sin(batch.positions, frequencies, 1.0, False, dim)
        queries = RawQKV(sums[:rows], 2 * group, gains, 1e-6, turns)
        queries = ops.rope(queries, batch, kv) if rows > 1 else queries
        return ops.attend(queries, kv, window, True, batch).values()[:1], kv.pool

    (alone, pool), (padded, padded_pool) = run(cuda, 1), run(cuda, 2)
    assert torch.equal(alone, padded) and torch.equal(pool, padded_pool)
    assert_near(alone, run(reference, 1)[0], 2 * BFLOAT16)


@pytest.mark.parametrize("keeps_first", [False, True])
def test_a_ring_is_read_and_written_where_its_table_says(keeps_first):
    numbers = torch.arange(20)
    own = (1 + numbers % 3) * (numbers > 0) if keeps_first else numbers % 3
    table = (2 + torch.arange(2)[:, None] * (3 + keeps_first) + own).int().to(DEVICE)
    pool, sums = randn(2, 1, 10, 64, 64).bfloat16(), randn(3, 1, 256)
    batch = batch_of((1, 64 * 7 - 1, 2), (0, 5, 1))
    turns = cuda.rope_cos_sin(batch.positions, randn(32), 1.0, False, 64)

    def run(ring):
        kv = PagedKV(pool.clone(), table, ring)
        queries = cuda.rope(RawQKV(sums, 2, None, 1e-6, turns), batch, kv)
        return cuda.attend(queries, kv, 100, True, batch).planes, kv.pool

    for worked_out, looked_up in zip(run(Ring(2, 3, keeps_first)), run(None), strict=True):
        assert torch.equal(worked_out, looked_up)


def test_a_chunks_two_launch_shapes_give_the_same_bits(monkeypatch):
    kv, batch, results = paged(1, 64, 4), batch_of((1, 70, 150)), []
    queries = Queries(randn(150, 2, 64).bfloat16(), None)
    for shape in ((4, 4, 2), (8, 2, 1)):
        monkeypatch.setattr(prefill, "block_shape", lambda *_, shape=shape: shape)
        results.append(cuda.attend(queries, kv, 100, True, batch).planes)
    assert torch.equal(*results)


@needs_gpu
@pytest.mark.parametrize(("group", "dim", "window"), [(6, 128, None), (9, 128, 512), (3, 64, None)])
def test_a_rows_attention_has_the_same_bits_in_any_span(group, dim, window):
    kv, start = paged(2, dim, 80), 4090
    q, gates = randn(64, 2 * group, dim).bfloat16(), randn(64, 2 * group).exp()

    def attend(first, rows):
        queries = Queries(q[first : first + rows].clone(), gates[first : first + rows].clone())
        return cuda.attend(queries, kv, window, True, batch_of((1, start + first, rows))).planes

    alone = torch.cat([attend(i, 1) for i in range(64)])
    for first, rows in ((0, 64), (3, 16), (5, 7), (9, 4)):
        assert torch.equal(attend(first, rows), alone[first : first + rows])
