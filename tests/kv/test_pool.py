"""A seeded property of the pool and the page table: attention never sees where a page is."""

import random

import pytest
import torch

from shoal.checkpoint.spec import LayerSpec, ModelSpec, Rope
from shoal.config import Attend
from shoal.engine.rounds import Span, describe
from shoal.kernels.backend import TorchBackend
from shoal.kernels.batch import Batch, Queries
from shoal.kernels.kv_quant.layout import ColdAttentionModes
from shoal.kv.config import CacheConfig, KVConfig
from shoal.kv.device.cache import KVCache
from shoal.kv.prefix.storage import TensorStorage

PAGE, PAGES, CHUNK, DIM, CPU = 64, 16, 128, 8, torch.device("cpu")
LAYER = LayerSpec(4, Rope(()), None, 1)
SPEC = ModelSpec("llama", 1, 1, 2, DIM, 1e-6, PAGES * PAGE, (LAYER,) * 2, False, False)


class Rig:
    """Two slots, with physical pages handed out in an order of its own."""

    def __init__(self, kv, seed):
        self.cache = KVCache(
            SPEC, CacheConfig(2, PAGES * PAGE, 40, CHUNK, 0, kv), TorchBackend(), CPU
        )
        self.storage = TensorStorage(self.cache, None, 2**22, CPU)
        self.physical_pages, self.choose = [[], []], random.Random(seed)

    def take_pages(self, slot):
        free = sorted(set(range(40)) - set(self.physical_pages[1 - slot]))
        self.physical_pages[slot] = self.choose.sample(free, PAGES)
        self.storage.map_pages(slot, 0, self.physical_pages[slot])

    def fork(self, slot, pages):
        """Copy the other slot's first pages to new physical pages, by way of the host."""
        snapshot = range(PAGES, PAGES + self.storage.ring_blocks(pages, False))
        self.storage.save_rings(1 - slot, pages, False, snapshot)
        self.storage.save_pages(self.physical_pages[1 - slot][:pages], range(pages))
        self.take_pages(slot)
        self.storage.load_pages(self.physical_pages[slot][:pages], range(pages))
        self.storage.load_rings(slot, pages, False, snapshot)
        self.storage.restore_hot_pages(slot, pages)

    def run(self, slot, start, entries, queries, kept):
        """A prefill pass if `kept` is None. Otherwise a round, whose other rows are rejected."""
        rows, outputs = len(queries), []
        words = torch.tensor(describe([Span(slot, start, [0] * rows)], rows, 1), dtype=torch.int32)
        layers, positions = (
            self.cache.for_round(ColdAttentionModes(True, True)),
            start + torch.arange(rows),
        )
        batch = Batch.over(words, rows, rows)
        if kept is None:
            layers = self.cache.for_prefill(batch, self.cache.config.kv.chunk_pattern(start))
        for layer, new in zip(layers, entries, strict=True):
            pool, table, _ = layer.kv
            pool[:, :, table[slot, positions // PAGE % table.shape[1]], positions % PAGE] = new
            outputs.append(
                layer.attend(TorchBackend(), Queries(queries, None), LAYER, batch).values()
            )
        self.cache.full.cold.update_pool()
        if kept and (filled := (start + kept) // PAGE - start // PAGE):
            self.storage.quantise_pages(slot, start // PAGE, filled)
        return torch.stack(outputs)

    def check_pool(self):
        cold = self.cache.full.cold.all
        for places, home, pool in zip(cold.places, cold.home, cold.pool, strict=True):
            assert sorted(places[places >= 0].tolist()) == list(range(len(pool)))
            assert torch.equal(pool[places[places >= 0]], home[places >= 0])


def plain_attention(entries, queries):
    """Entries [layers, 2, kv_heads, tokens, dim] end with the queries' own."""
    tokens, rows = entries.shape[3], len(queries)
    visible = torch.ones(rows, tokens, dtype=torch.bool).tril(tokens - rows)
    return torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(0, 1).expand(2, -1, -1, -1), *entries.unbind(1), visible, enable_gqa=True
    ).transpose(1, 2).flatten(2)  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kv",
    [
        KVConfig(),
        KVConfig(4, Attend(384, 320)),
        KVConfig(8, Attend(256, 256, True), look_ahead=False),
    ],
    ids=["exact", "4 bits, best", "8 bits, latest"],
)
def test_any_pool_gives_the_same_bits_through_rounds_chunks_and_trips_to_the_host(kv, seed):
    choose, normal = random.Random(seed), torch.Generator().manual_seed(seed)
    whole, small = Rig(kv, 0), Rig(kv._replace(resident_pages=choose.randint(1, 9)), 1)
    small.cache.full.cold.all.home.zero_(), small.cache.full.cold.all.pool.zero_()
    pasts = [torch.empty(2, 2, 2, 0, DIM)] * 2
    for rig in (whole, small):
        rig.take_pages(0), rig.take_pages(1)
    for _ in range(90):
        slot = choose.randrange(2)
        other = pasts[1 - slot].shape[3] // PAGE
        if other and choose.random() < 0.08:
            pages = choose.randint(1, other) if kv.bits == 16 else other
            whole.fork(slot, pages), small.fork(slot, pages)
            pasts[slot] = pasts[1 - slot][:, :, :, : pages * PAGE]
        if pasts[slot].shape[3] + CHUNK > PAGES * PAGE:
            pasts[slot] = pasts[slot][:, :, :, :0]
        start, kept = pasts[slot].shape[3], None
        if choose.random() < 0.4:
            rows = min(choose.choice([CHUNK, choose.randint(1, CHUNK)]), CHUNK - start % CHUNK)
        else:
            rows = choose.choice([1, 5, 16, PAGE])
            kept = choose.randint(1, rows)
        entries = torch.randn(2, 2, 2, rows, DIM, generator=normal)
        queries = torch.randn(rows, 4, DIM, generator=normal)
        output, seen = whole.run(slot, start, entries, queries, kept), (pasts[slot], entries)
        assert torch.equal(small.run(slot, start, entries, queries, kept), output)
        if kv == KVConfig() or kept is None:  # a prefill pass reads everything
            error = (output - plain_attention(torch.cat(seen, 3), queries)).abs().max()
            assert error < {16: 1e-5, 8: 0.02, 4: 0.3}[kv.bits]
        small.check_pool()
        pasts[slot] = torch.cat(seen, 3)[:, :, :, : start + (kept or rows)]
    assert all(small.cache.full.cold.traffic())
