import pytest
import torch

from shoal.config import Attend
from shoal.engine.rounds import Span, kinds_of
from shoal.kernels.attention import decode, paged, selection
from shoal.kernels.batch import PagedKV, Queries, RawQKV
from shoal.kernels.kv_quant.layout import ColdAttentionModes, Moves, PartialAttention
from shoal.kv.config import KVConfig
from tests.kernels.paged import KV_HEADS, PAGE, filled, random_entries
from tests.kernels.support import DEVICE, GPU, assert_near, batch_of, cuda, randn, reference

BEST, LATEST = Attend(8 * PAGE, 6 * PAGE), Attend(8 * PAGE, 6 * PAGE, recent=True)  # 3 picks
ON_A_GPU = [(bits, rule, 128) for bits in (4, 8, 16) for rule in (BEST, LATEST, None)]


@pytest.fixture(autouse=True)
def few_splits_in_the_interpreter(monkeypatch):
    """It is slow for each program, and this gives a split several of a short sequence's pages."""
    if not GPU:
        monkeypatch.setattr(paged, "_SPLITS", 4)
        monkeypatch.setattr(paged, "_PICK_SPLITS", 2)


def random_queries(rows, dim, group=3):
    heads = KV_HEADS * group
    return Queries((0.5 * randn(rows, heads, dim)).bfloat16(), randn(rows, heads).abs())


def favour(entries, pages):
    """Make these the clear picks of queries that lean along channel 0, and leave the hot alone."""
    others = [n for n in range(1, entries.shape[2] - 2) if n not in pages]
    entries[0, :, others, :, 0] = -8 * entries.shape[4] ** 0.5


def attend(ops, layer, queries, batch):
    spans = [Span(0, start, [0] * rows) for _, rows, start, _ in batch.spans.tolist()]
    kinds = kinds_of(spans, layer.pattern)
    return ops.attend_paged(queries, layer.hot, layer.cold, layer.pattern, kinds, batch).values()


@pytest.mark.parametrize(
    ("bits", "rule", "dim"),
    [(4, BEST, 128), (4, LATEST, 32), (8, BEST, 64), (16, None, 80), *ON_A_GPU * GPU],
)
def test_a_round_matches_its_reference_across_the_switch_to_selection(bits, rule, dim):
    sequences, queries = [random_entries(n, dim) for n in (9, 13, 2)], random_queries(9, dim)
    if rule == BEST:
        queries.heads[:, :, 0] = 2
        favour(sequences[0], [1, 3, 6])
        favour(sequences[1], [2, 7, 9])
    layer = filled(KVConfig(bits, rule, resident_pages=20), *sequences)
    batch = batch_of((0, 8 * PAGE - 2, 4), (1, 12 * PAGE - 1, 2), (2, 63, 2), dead=1, empty_spans=1)
    ours = attend(cuda, layer, queries, batch)
    read = layer.cold.interest == 1
    layer.cold.interest.zero_()
    assert_near(
        ours[:8], attend(reference, layer, queries, batch)[:8], 0.01 if bits == 16 else 0.04
    )
    assert not ours[8].any()
    assert read.any() and torch.equal(read, layer.cold.interest == 1)


@pytest.mark.parametrize("page", [7, 8])  # a row in the first sweeps, and one in the second picks
def test_a_single_row_has_the_same_bits_with_rope_inside_attention_as_before_it(page):
    entries, batch = random_entries(9, 64), batch_of((0, page * PAGE + 5, 1))
    turns = cuda.rope_cos_sin(batch.positions, randn(32), 1.0, False, 64)
    qkv = RawQKV(randn(1, 1, 16 * 64 + 12), 12, randn(2, 64), 1e-6, turns)
    inside, before = (filled(KVConfig(4, BEST), entries) for _ in range(2))
    assert torch.equal(
        attend(cuda, inside, qkv, batch),
        attend(cuda, before, cuda.rope(qkv, batch, before.hot), batch),
    )
    assert torch.equal(inside.hot.pool, before.hot.pool)


def test_the_size_of_attentions_blocks_changes_no_bit(monkeypatch):
    layer = filled(KVConfig(4), random_entries(7, 64), random_entries(5, 64))
    batch, results = batch_of((0, 6 * PAGE - 3, 6), (1, 4 * PAGE, 1), dead=1), []
    queries = random_queries(8, 64, group=6)
    for rows in (1, 4, 8):
        monkeypatch.setattr(decode, "rows_together", lambda _, rows=rows: rows)
        results.append(attend(cuda, layer, queries, batch))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_sweep_adds_little_error_to_that_of_the_stored_pages(bits):
    """Each split has over 8 pages, which the kernel looks up in two runs."""
    pages = 10 + 9 * paged._SPLITS
    entries, queries = random_entries(pages, 64), random_queries(3, 64, group=6)
    entries[0] *= 0.25  # so that every page counts
    layer, batch = filled(KVConfig(bits), entries), batch_of((0, (pages - 1) * PAGE - 1, 3))
    assert_near(attend(cuda, layer, queries, batch), attend(reference, layer, queries, batch), 0.01)


def test_a_round_with_no_cold_pages_may_skip_them():
    layer, queries = filled(KVConfig(4, BEST), random_entries(3, 64)), random_queries(1, 64)
    arguments = queries, layer.hot, layer.cold, layer.pattern
    batch = batch_of((0, layer.pattern.cold_from - 1, 1))
    skipping = cuda.attend_paged(*arguments, ColdAttentionModes(False, False), batch).values()
    assert torch.equal(
        skipping, cuda.attend_paged(*arguments, ColdAttentionModes(), batch).values()
    )


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_rows_picks_merge_to_the_same_bits_alone_and_among_a_sweeps_splits(dim, monkeypatch):
    monkeypatch.undo()
    few, many = paged._PICK_SPLITS, paged._SPLITS
    queries, batch = random_queries(1, dim), batch_of((0, 999, 1))
    rows, heads, _ = queries.heads.shape

    def parts(splits):
        return PartialAttention(
            randn(rows, heads, splits, dim).bfloat16(), randn(rows, heads, splits)
        )

    hot, picked, spread = parts(3), parts(few), parts(many)
    spread.values.fill_(torch.nan), spread.lse.fill_(-torch.inf)
    spread.values[:, :, :: many // few], spread.lse[:, :, :: many // few] = picked
    alone, among = (decode.merge(queries, hot, batch, c, 0, True) for c in (picked, spread))
    assert torch.equal(alone.planes, among.planes)


def test_at_16_bits_reading_everything_is_plain_attention():
    entries, queries = random_entries(13, 64), random_queries(3, 64)
    table = torch.arange(13, dtype=torch.int32, device=DEVICE)[None]
    batch = batch_of((0, 12 * PAGE - 1, 3))
    plain = reference.attend(queries, PagedKV(entries, table), None, True, batch).values()
    assert_near(attend(reference, filled(KVConfig(), entries), queries, batch), plain, 1e-5)


def test_each_row_and_head_picks_the_pages_that_hold_its_best_keys_and_ties_go_to_the_earliest():
    entries, queries = random_entries(40, 64), random_queries(3, 64, group=1)
    entries[0] *= 0.1
    wanted = {(0, 0): [4, 20, 36], (0, 1): [1, 17, 33], (1, 0): [5, 16, 37], (1, 1): [2, 3, 31]}
    for (row, head), pages in wanted.items():
        entries[0, head, pages, row] = 4 * queries.heads[row, head]
    queries.heads[2] = 0
    layer, batch = filled(KVConfig(4, BEST), entries), batch_of((0, 39 * PAGE, 3))
    view = decode.View(64 * layer.pattern.tail, hot=True)
    _, hot, quantised = decode.attend_in_splits(queries, layer.hot, view, batch, layer.cold.balance)
    picks = selection.pick(queries.heads, quantised, hot.lse, layer.cold, layer.pattern, batch)
    for (row, head), pages in (wanted | {(2, 0): [1, 2, 3]}).items():
        assert picks[row, head].tolist() == layer.cold.table[0, pages].tolist()


def test_a_rows_picks_do_not_depend_on_the_number_of_sms(monkeypatch):
    """With one SM, a block scans all 70 pages in three turns. With 132, each has a block."""
    rule, queries = Attend(8 * PAGE, 30 * PAGE), random_queries(1, 64)
    layer, batch = filled(KVConfig(4, rule), random_entries(70, 64)), batch_of((0, 69 * PAGE, 1))
    view, picks = decode.View(PAGE * layer.pattern.tail, hot=True), []
    _, hot, quantised = decode.attend_in_splits(queries, layer.hot, view, batch, layer.cold.balance)
    for count in (1, 132):
        monkeypatch.setattr(selection, "multiprocessors", lambda count=count: count)
        picks.append(
            selection.pick(queries.heads, quantised, hot.lse, layer.cold, layer.pattern, batch)
        )
    assert torch.equal(*picks)


@pytest.mark.parametrize("bits", [4, 8, 16] if GPU else [4])
@pytest.mark.parametrize("rule", [BEST, LATEST, None] if GPU else [BEST])
@pytest.mark.parametrize("dim", [64, 128] if GPU else [64])
def test_a_rows_bits_depend_on_neither_the_other_rows_nor_the_pool(bits, rule, dim):
    rows, pages = (40, 90) if GPU else (4, 9)
    rule = rule and rule._replace(dense=(pages - 1) * PAGE)
    entries, queries = random_entries(pages, dim), random_queries(rows, dim, group=6)
    start = (pages - 1) * PAGE - rows // 2
    whole, paging = (filled(KVConfig(bits, rule, resident_pages=n), entries) for n in (None, 3))
    together = attend(cuda, whole, queries, batch_of((0, start, rows)))
    for first, count in [(0, 1), (rows - 1, 1), *[(18, 4), (15, 8), (10, 16)] * GPU]:
        some = Queries(*(part[first : first + count].clone() for part in queries))
        apart = attend(cuda, paging, some, batch_of((0, start + first, count)))
        assert torch.equal(apart, together[first : first + count])


@pytest.mark.parametrize("ahead", [True, False])
def test_admission_and_fetching_match_their_reference(ahead):
    entries, results = random_entries(20, 32), []
    marks = torch.tensor([0, 0, 0, 0.5, 1], device=DEVICE)[torch.randint(5, (4, KV_HEADS, 21))]
    for ops in (cuda, reference):
        cold = filled(KVConfig(4, resident_pages=5), entries).cold
        cold.home[:, :, 0] = torch.arange(21, device=DEVICE)
        cold.pool[:, :, 0] = torch.arange(5, device=DEVICE)
        scores, traffic = torch.zeros_like(cold.interest), torch.zeros(3, device=DEVICE).long()
        moves = Moves(*(cold.places.new_zeros(KV_HEADS, *shape) for shape in ([5], [5], [])))
        for interest in marks:
            cold.interest.copy_(interest)
            ops.admit(cold, scores, ahead, traffic, moves)
            ops.fetch(cold, moves)
        heads, frames = (cold.places >= 0).nonzero(as_tuple=True)
        assert torch.equal(cold.pool[heads, cold.places[heads, frames]], cold.home[heads, frames])
        assert len(frames) == KV_HEADS * 5 and not cold.interest.any()
        results.append((cold.places, scores, traffic))
    torch.testing.assert_close(*results)
    assert results[0][2][0] == (marks == 1).sum() and results[0][2].all()


@pytest.mark.parametrize("bits", [4, 8])
def test_pages_of_zeros_are_read_like_any_others(bits):
    """Their scales are zero, as in a pruned head."""
    entries, queries = random_entries(7, 64), random_queries(1, 64)
    entries[:, :, :5] = 0
    layer, batch = filled(KVConfig(bits), entries, ops=cuda), batch_of((0, 6 * PAGE + 40, 1))
    assert_near(*(attend(ops, layer, queries, batch) for ops in (cuda, reference)), 0.04)
