"""A runner without tensors, whose tokens depend on every key that a real model would read."""

from itertools import cycle
from types import SimpleNamespace

import numpy as np

from shoal.core import DraftBlock, ExpertTraffic
from shoal.engine.engine import Engine
from shoal.engine.rounds import Outcome, RoundShape, Span
from shoal.kv.config import CacheConfig
from shoal.speculation.speculator import Speculator

PAGE, WINDOW, VOCAB, STALE = 64, 64, 50_021, -1
RING, LAYERS = WINDOW + 3 * PAGE, 8


def reply_to(prompt, count):
    """A key is the sum of the tokens up to it, and the next token the sum of the keys."""
    key, total, reply = sum(prompt), int(np.cumsum(prompt).sum()), []
    for _ in range(count):
        reply.append(total % VOCAB)
        key += reply[-1]
        total += key
    return reply


class FakeStorage:
    """A `Storage` that overwrites the source of each move, so that a stale read is noticed."""

    block_bytes = 8 * PAGE

    def __init__(self, slots, physical_pages, host_blocks, context=1024, sliding=True):
        self.host_blocks, self.sliding, self.pages_loaded = host_blocks, sliding, 0
        self.pool, self.host = (np.full((n, PAGE), STALE) for n in (physical_pages, host_blocks))
        self.table = np.zeros((slots, context // PAGE), int)
        self.hot = np.full((slots, context // PAGE, PAGE), STALE)  # pages not quantised yet
        self.rings = np.full((2, slots, RING), STALE)  # the target's, then the drafter's

    def close(self):
        pass

    def map_pages(self, slot, first, physical_pages):
        self.table[slot, first : first + len(physical_pages)] = physical_pages

    def quantise_pages(self, slot, first, count):
        self.pool[self.table[slot, first : first + count]] = self.hot[slot, first : first + count]

    def restore_hot_pages(self, slot, pages):
        self.hot[slot] = STALE

    def save_pages(self, physical_pages, blocks):
        self.host[blocks], self.pool[physical_pages] = self.pool[physical_pages], STALE

    def load_pages(self, physical_pages, blocks):
        self.pool[physical_pages], self.host[blocks] = self.host[blocks], STALE
        self.pages_loaded += len(physical_pages)

    def copy_pages(self, physical_pages, blocks):
        self.host[blocks] = self.pool[physical_pages]

    def copy_blocks(self, sources, blocks):
        self.host[blocks] = self.host[sources]

    def fence(self):
        return lambda: None

    def view(self, block):
        return self.host[block].view(np.uint8).data

    def kept_rings(self, drafter):
        return [0] * self.sliding + [1] * drafter

    def ring_blocks(self, pages, drafter):
        return len(self.kept_rings(drafter))

    def save_rings(self, slot, pages, drafter, blocks):
        for ring, block in zip(self.kept_rings(drafter), blocks, strict=True):
            self.host[block] = self.rings[ring, slot, _window(pages * PAGE)]

    def load_rings(self, slot, pages, drafter, blocks):
        self.rings[:, slot] = STALE
        for i, ring in enumerate(self.kept_rings(drafter)):
            self.rings[ring, slot, _window(pages * PAGE)] = self.host[blocks[i]]


def _window(end):
    return np.arange(max(0, end - WINDOW), end) % RING


class FakeRunner:
    def __init__(self, capacity, storage):
        self.capacity, self.storage, self.prefilled = capacity, storage, []
        self.cache_config = capacity
        self.target = SimpleNamespace(spec=SimpleNamespace(vocab=VOCAB, architecture="fake"))
        self.layers_left, self.chunk_was_finite = LAYERS, True
        self.expert_cache, self.expert_traffic = None, ExpertTraffic()
        self.drafting = {}  # by slot, as its prefill said
        self.sampler = SimpleNamespace(assign=lambda slot, *_: self.drafting.pop(slot, None))

    def prefill(self, span, encodes, bounded, layers):
        rings = self.storage.rings[:, span.slot]
        if self.layers_left == LAYERS:
            self._before = span, rings.copy()
        assert span == self._before[0]
        self.layers_left -= layers or self.layers_left
        if self.layers_left:
            rings[:] = STALE
            return None
        self.layers_left, rings[:] = LAYERS, self._before[1]
        self.prefilled.append((span.start, span.start + len(span.tokens)))
        self.drafting[span.slot] = encodes
        self._run(span, encodes, checks_drafter=encodes, read=span.start)
        first = span.start // PAGE
        self.storage.quantise_pages(
            span.slot, first, (span.start + len(span.tokens)) // PAGE - first
        )
        return "states"

    def graph_for(self, span, encodes, fast):
        return None

    def replay_prefill(self, span, encodes, fast):
        return False

    def finish_prefill(self):
        return self.chunk_was_finite

    def shape(self, rows, sequences, drafts, alternatives, kinds):
        return RoundShape(rows, sequences, encodes=drafts is not None)

    def start_round(self, spans, shape):
        self._in_flight = [self._round(spans, shape)]

    def start_next_round(self, spans, shape):
        [(last, outcomes)], following = self._in_flight, []
        for source, _ in spans:
            (slot, start, _), new = last[source], outcomes[source].tokens
            following.append(Span(slot, start + len(new), new[-1:]))
        self._in_flight.append(self._round(following, shape, behind=last))

    def clear_nonfinite(self):
        pass

    def finish_round(self):
        return self._in_flight.pop(0)[1]

    def _round(self, spans, shape, behind=()):
        """The pages that the round `behind` it filled are not quantised yet."""
        outcomes, read = [], {span.slot: span.start for span in (*spans, *behind)}
        for span in spans:
            drafting = self.drafting.get(span.slot, False)
            chosen = self._run(span, shape.encodes, drafting, read[span.slot])
            right = [a == b for a, b in zip(span.tokens[1:], chosen, strict=False)]
            new = chosen[: 1 + [*right, False].index(False)]
            outcomes.append(Outcome(new, [0.0] * len(new), DraftBlock(), verified=len(right)))
        return spans, outcomes

    def _run(self, span, encodes, checks_drafter, read):
        (slot, start, tokens), storage = span, self.storage
        positions = np.arange(start + len(tokens))
        where = storage.table[slot, positions // PAGE] * PAGE + positions % PAGE
        cold, hot = read // PAGE * PAGE, storage.hot[slot].ravel()
        past = np.concatenate([storage.pool.ravel()[where[:cold]], hot[cold:start]])
        for ring in storage.kept_rings(checks_drafter):
            assert np.array_equal(storage.rings[ring, slot, _window(start)], past[-WINDOW:])
        keys = np.cumsum(tokens) + (past[-1] if start else 0)
        hot[positions[start:]] = keys
        storage.rings[: 1 + encodes, slot, positions[start:] % RING] = keys
        return ((past.sum() + np.cumsum(keys)) % VOCAB).tolist()


def fake_engine(*, physical_pages, host_blocks, context=1024, slots=4, sliding=True):
    """Its chunks are two pages long, so it saves a prefix every 256 tokens."""
    storage = FakeStorage(slots, physical_pages, host_blocks, context, sliding)
    runner = FakeRunner(CacheConfig(slots, context, physical_pages, 2 * PAGE), storage)
    text = SimpleNamespace(sampling={}, stop_ids=frozenset())
    engine, turns = Engine(runner, Speculator(0, False, None), text, None, ""), cycle([4, 8, 8])
    engine._loop._pacer.layers = lambda _, left: min(next(turns), left)  # the clock is not seeded
    return engine
