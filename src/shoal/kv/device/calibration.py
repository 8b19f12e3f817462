"""Measures a scale for each key channel, which lowers the error of quantised attention.

Quantisation spreads its error evenly over the channels, so a channel that queries weigh heavily is
enlarged first. These scales (`ColdKV.balance`) come from running the model on a fixed text. The
text is part of the KV format: changing one word would change replies and orphan disk caches.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.spec import LayerSpec, Rope
from shoal.core import PAGE_TOKENS
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries, RawQKV
from shoal.kv.device.full import PagedPrefillCache

TOKENS = 512
TEXT = '''\
The harbour office keeps a ledger of every boat that lands a catch. Until 1998 it was written by
hand; since then a small program has read the scales, and on 14 March it began to drop rows. Why?
The log said only "warning: skipped 37 of 2,416 records (bad weight)", so we opened the parser.

```python
def read_landings(path: Path, *, limit: int = 10_000) -> dict[str, list[float]]:
    """Weights in kilograms, by the boat's registration."""
    landings = defaultdict(list)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(csv.DictReader(file), start=2):
            if number > limit:
                raise ValueError(f"{path.name} has more than {limit} rows")
            try:
                landings[row["boat"].strip().upper()].append(float(row["kg"]))
            except (KeyError, ValueError) as error:
                log.warning("line %d: %s", number, error)
    return dict(landings)
```

The new scales write 412,5 where the old ones wrote 412.5, and `float` refuses the comma. There are
three ways to mend it: change the scales' locale, accept both marks, or store whole grams. We chose
the last, because integers add up exactly, and changed the query and the page to match:

    SELECT boat, SUM(grams) / 1000.0 AS kg FROM landings WHERE day >= '2021-01-01' GROUP BY boat;

```js
export async function totals(day) {
  const reply = await fetch(`/api/totals?day=${encodeURIComponent(day)}`);
  if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
  return (await reply.json()).filter((row) => row.kg > 0).sort((a, b) => b.kg - a.kg);
}
```

    $ git diff --stat && make test
    src/ledger/parse.py | 9 +++++----
    48 passed, 1 skipped in 0.73s
    {"boat": "PZ-107", "kg": 412.5, "species": ["hake", "mackerel"], "checked": true}

Please run the import again tonight, and tell me if any of last week's totals change.
'''
# Scales are rounded to coarse steps, so that noise in the last bits does not change them.
_STEPS_AN_OCTAVE, _MAX_STEPS = 4, 16
_SCALES = [2 ** (step / _STEPS_AN_OCTAVE) for step in range(-_MAX_STEPS, _MAX_STEPS + 1)]


class CalibratingCache(NamedTuple):
    """Wraps a layer's cache for the prefill of `TEXT`, and sets the layer's channel scales."""

    cache: PagedPrefillCache

    @property
    def kv(self) -> PagedKV:
        return self.cache.kv

    def attend(
        self, ops: Backend, queries: Queries | RawQKV, spec: LayerSpec, batch: Batch
    ) -> Activations:
        # Page 0 is left out, because attention never reads it quantised.
        keys = self.kv.pool[0, :, self.kv.table[0, 1 : batch.rows // PAGE_TOKENS]].float()
        if isinstance(queries, Queries) and keys.numel():
            q = queries.heads[PAGE_TOKENS:].float().unflatten(1, (len(keys), -1))
            key_power = _mean_over_rope_pairs(
                (keys - keys.mean(2, True)).square().mean((1, 2)), spec.rope
            )
            query_power = _mean_over_rope_pairs(q.square().mean((0, 2)), spec.rope)
            octaves = ((key_power + 1e-20).log2() - (query_power + 1e-20).log2()) / 4
            octaves = (octaves - octaves.mean(1, True)).nan_to_num()
            steps = (octaves * _STEPS_AN_OCTAVE).round().clamp(-_MAX_STEPS, _MAX_STEPS).long()
            balance = self.cache.cold.balance
            balance.copy_(balance.new_tensor(_SCALES)[steps + _MAX_STEPS])
        return self.cache.attend(ops, queries, spec, batch)


def _mean_over_rope_pairs(power: Tensor, rope: Rope) -> Tensor:
    """Give both channels of each rope pair their mean.

    Rope rotates them into each other, slow pairs only at positions far beyond this short text.
    """
    pairs = len(rope.frequencies)
    shape, axis = ((pairs, 2), 2) if rope.interleaved else ((2, pairs), 1)
    rotated = power[:, : 2 * pairs].unflatten(1, shape)
    shared = rotated.mean(axis, True).expand_as(rotated).flatten(1)
    return torch.cat([shared, power[:, 2 * pairs :]], 1)
