"""Whatever was written before, every key that a row may see is the one at its position."""

import random
from types import SimpleNamespace

import pytest
import torch

from shoal.checkpoint.spec import LayerSpec, ModelSpec, Rope
from shoal.engine.rounds import Span, describe_chunk
from shoal.kernels.batch import Batch
from shoal.kernels.kv_quant.layout import ChunkPattern, ColdAttentionModes
from shoal.kv.config import CacheConfig
from shoal.kv.device.cache import KVCache

PAGE, SPAN, CONTEXT, SLOTS, CHUNK = 64, 64, 1536, 2, 320
REJECTED = -1.0


def cache_for(windows, architecture="laguna", context=CONTEXT):
    layers = tuple(LayerSpec(1, Rope(()), window, 1) for window in windows)
    spec = ModelSpec(architecture, 1, 1, 1, 1, 1e-6, context, layers, False, False)
    config = CacheConfig(SLOTS, context, SLOTS * context // PAGE, CHUNK)
    return KVCache(spec, config, SimpleNamespace(kv_type=torch.float64), torch.device("cpu"))


def run_pass(layers, windows, slot, start, rows, kept):
    """Write and then read each layer as attention does. Rows after `kept` are rejected drafts."""
    for number, (layer, window) in enumerate(zip(layers, windows, strict=True)):
        pool, table, _ = layer.kv
        seen = torch.arange(max(0, start - window + 1) if window else 0, start + rows)
        pages = table[slot, seen // PAGE % table.shape[1]].long()
        marks = (number * SLOTS + slot) * CONTEXT + seen.double()
        marks[seen >= start + kept] = REJECTED
        pool[:, 0, pages[-rows:], seen[-rows:] % PAGE, 0] = marks[-rows:]
        assert torch.equal(pool[:, 0, pages, seen % PAGE, 0], marks.expand(2, -1)), (start, rows)
        layer.settle()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("window", [1, 63, 64, 65, 66, 512])
def test_chunks_and_rounds_of_several_sequences_never_disturb_a_key_in_view(window, seed):
    choose, windows = random.Random(seed), [window, window, 130]
    cache, lengths = cache_for(windows), [0] * SLOTS
    for _ in range(60):
        slot = choose.randrange(SLOTS)
        start = lengths[slot] if lengths[slot] + CHUNK <= CONTEXT else 0
        if choose.random() < 0.4:
            rows = choose.choice([CHUNK, PAGE - start % PAGE, choose.randint(1, CHUNK)])
            kept = rows = min(rows, CHUNK - start % CHUNK)
            padded = choose.choice([rows, CHUNK])
            words = torch.from_numpy(describe_chunk(Span(slot, start, [0] * rows), padded))
            layers = cache.for_prefill(Batch.over(words, padded, padded), ChunkPattern(9, 0))
        else:
            rows = choose.choice([SPAN, choose.randint(1, SPAN)])
            layers, kept = cache.layers, choose.choice([1, choose.randint(1, rows)])
        run_pass(layers, windows, slot, start, rows, kept)
        lengths[slot] = start + kept


def test_a_drafters_full_layer_keeps_the_whole_context_and_a_block_past_its_end():
    cache = cache_for([None], "dflash")
    run_pass(cache.layers, [None], 1, 0, CONTEXT, CONTEXT)
    run_pass(cache.layers, [None], 1, CONTEXT, 16, 0)


@pytest.mark.parametrize("architecture", ["laguna", "dflash"])
def test_the_ring_that_kernels_compute_is_the_table_that_the_reference_reads(architecture):
    for layer in cache_for([None, 65, None, 65, 512], architecture).for_round(ColdAttentionModes()):
        _, table, (first, size, keeps_first) = layer.kv
        numbers = torch.arange(table.shape[1])
        own = torch.where(numbers > 0, keeps_first + numbers % size, 0)
        assert torch.equal(table, first + torch.arange(SLOTS)[:, None] * (keeps_first + size) + own)


def test_rings_do_not_grow_with_the_context():
    short, long = (cache_for([None, 512], context=context) for context in (1024, 65536))
    entry_bytes = 2 * 8
    assert (
        short.ring_bytes == long.ring_bytes == (SLOTS * (512 + PAGE + SPAN) + CHUNK) * entry_bytes
    )
    assert long.full.cold.all.pool.nbytes == SLOTS * 65536 * entry_bytes
