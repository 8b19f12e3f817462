import pytest
import torch

from shoal.kernels.attention import cold as cold_attention
from shoal.kernels.attention import prefill, selection
from shoal.kernels.attention import reference as attention_reference
from shoal.kernels.batch import PagedKV, Queries
from shoal.kernels.kv_quant import layout
from shoal.kernels.kv_quant.layout import ChunkPattern
from shoal.kv.config import KVConfig
from tests.kernels.paged import KV_HEADS, PAGE, filled, random_entries
from tests.kernels.support import DEVICE, GPU, assert_near, batch_of, cuda, randn, reference

TAIL = 2
ALL = ChunkPattern(TAIL, 1 << 24)
ON_A_GPU = [
    (bits, dim, group) for bits in (4, 8, 16) for dim, group in ((128, 6), (80, 3), (256, 2))
]


@pytest.fixture(autouse=True)
def few_splits_in_the_emulator(monkeypatch):
    """This gives a split several of a short sequence's pages."""
    if not GPU:
        monkeypatch.setattr(cold_attention, "cold_splits", lambda rows, heads: 2)


def random_queries(rows, dim, group):
    heads = KV_HEADS * group
    return Queries((0.5 * randn(rows, heads, dim)).bfloat16(), randn(rows, heads).abs())


def plain(entries):
    pages = torch.arange(entries.shape[2], dtype=torch.int32, device=DEVICE)
    return PagedKV(entries, pages[None])


def attend(ops, entries, kv, queries, start, pattern=ALL, dead=0):
    batch = batch_of((0, start, len(queries.heads) - dead), dead=dead)
    return ops.attend_prefill(
        queries, plain(entries), filled(kv, entries).cold, pattern, batch
    ).values()


@pytest.mark.parametrize(
    ("bits", "dim", "group"), [(4, 128, 6), (4, 32, 2), (8, 64, 2), (16, 64, 2), *ON_A_GPU * GPU]
)
def test_a_padded_chunk_matches_its_reference(bits, dim, group):
    rows, pages = (300, 300) if GPU else (27, 7)
    entries, queries = random_entries(pages + 6, dim), random_queries(rows, dim, group)
    ours, expected = (
        attend(ops, entries, KVConfig(bits), queries, pages * PAGE - 9, dead=4)
        for ops in (cuda, reference)
    )
    assert_near(ours[:-4], expected[:-4], 0.01 if bits == 16 else 0.04)
    assert not ours[-4:].any()


@pytest.mark.parametrize("start", [0, 30, 3 * PAGE - 1, 5 * PAGE + 30])
def test_at_16_bits_reading_everything_is_plain_attention(start):
    entries, queries = random_entries(7, 64), random_queries(40, 64, 2)
    batch = batch_of((0, start, 5), dead=35)
    expected = reference.attend(queries, plain(entries), None, True, batch).values()
    for pattern in (ALL, ChunkPattern(TAIL, 0))[: 1 + (start < 3 * PAGE)]:
        for ops, tolerance in ((reference, 1e-5), (cuda, 0.01)):
            found = attend(ops, entries, KVConfig(), queries, start, pattern, dead=35)
            assert_near(found[:5], expected[:5], tolerance)
            assert not found[5:].any()


def test_faint_pages_count_and_pages_may_rise_by_any_amount(monkeypatch):
    """One head's pages grow ever louder. The other's first has a loud key with no value."""
    monkeypatch.setattr(cold_attention, "cold_splits", lambda rows, heads: 1)
    entries, queries = random_entries(21, 32), random_queries(2, 32, 2)
    entries[0] *= 0.1
    queries.heads[..., 0] = 32**0.5
    entries[0, 0, :19, :, 0] = torch.tensor([*range(0, 120, 10), *[120] * 7], device=DEVICE)[
        :, None
    ]
    entries[0, 1, 1, 5, 0], entries[1, 1, 1, 5] = 8, 0
    entries[0, 0, 18, 3, 0] += 100
    entries[1, 1, 2:] += 1
    ours, expected = (
        attend(ops, entries, KVConfig(8), queries, 20 * PAGE).view(8, -1)
        for ops in (cuda, reference)
    )
    assert_near(ours, expected, 0.04)


@pytest.mark.parametrize("bits", [4, 8, 16] if GPU else [4])
@pytest.mark.parametrize(
    "pattern", [ALL, ChunkPattern(TAIL, 2), ChunkPattern(TAIL, 2, selects=True)]
)
def test_a_chunks_bits_do_not_depend_on_the_pool(bits, pattern, monkeypatch):
    monkeypatch.setattr(layout, "_STAGING_BYTES", 0)  # so a head at a time
    entries, queries = random_entries(8, 32), random_queries(3, 32, 2)
    whole, paging = (
        attend(cuda, entries, KVConfig(bits, resident_pages=n), queries, 7 * PAGE, pattern)
        for n in (None, 3)
    )
    assert torch.equal(whole, paging)


def test_without_selection_a_budget_of_pages_takes_the_latest():
    entries, queries = random_entries(8, 64), random_queries(3, 64, 2)
    kept = entries[:, :, [0, 4, 5, 6, 7]]
    expected = reference.attend(
        queries, plain(kept), None, True, batch_of((0, 4 * PAGE, 3))
    ).values()
    for ops in (reference, cuda):
        assert_near(
            attend(ops, entries, KVConfig(), queries, 7 * PAGE, ChunkPattern(TAIL, 2)),
            expected,
            0.01,
        )


@pytest.mark.parametrize("group", [1, 2, 3, 6, 8])
def test_every_head_is_sampled_at_every_eighth_row(group):
    heads, spans = KV_HEADS * group, torch.tensor([[0, 192, 0, 0]])
    sample = attention_reference.sampled_queries(torch.Size((192, heads, 64)), KV_HEADS, spans)
    for head in range(heads):
        rows = (sample[sample % heads == head] // heads).tolist()
        assert rows == list(range(rows[0], 192, 8)) and rows[0] < 8


@pytest.mark.parametrize(("bits", "group"), [(4, 6), (8, 2), (16, 2)])
def test_each_tile_reads_the_pages_that_its_sampled_queries_look_for(bits, group, monkeypatch):
    """Only at 4 bits does this cache keep a key index."""
    monkeypatch.setattr(selection, "SCAN_BYTES", 0)  # so a tile at a time
    rows = layout.tile_queries(group, 64) // group + 17
    entries, queries = random_entries(12, 64), random_queries(rows, 64, group)
    entries[0] *= 0.1
    sample = attention_reference.sampled_queries(
        queries.heads.shape, KV_HEADS, batch_of((0, 0, rows)).spans
    ).view(2, KV_HEADS, -1)
    wanted = [[[1, 9], [3, 4]], [[2, 8], [5, 9]]]  # by tile and KV head
    for tile, head, n in torch.cartesian_prod(*[torch.arange(2)] * 3).tolist():
        query = queries.heads.flatten(0, 1)[sample[tile, head, 1 + 2 * n]]
        entries[0, head, wanted[tile][head][n], 7 * tile] = 5 * query
    cold, batch = filled(KVConfig(bits), entries).cold, batch_of((0, 11 * PAGE, rows))
    pattern = ChunkPattern(TAIL, 2, selects=True)
    lse = prefill.attend_near(queries, plain(entries), TAIL, batch).lse
    for module in (attention_reference, selection):
        assert module.pick_for_tiles(queries.heads, lse, cold, pattern, batch).tolist() == wanted
    ours, expected = (
        attend(ops, entries, KVConfig(bits), queries, 11 * PAGE, pattern)
        for ops in (cuda, reference)
    )
    assert_near(ours, expected, 0.01 if bits == 16 else 0.04)
