"""The short kernel check that runs the first time a card starts each kind of model."""

from __future__ import annotations

import hashlib
import json
import logging
import random
from copy import copy
from dataclasses import replace

import torch

from shoal import __version__
from shoal.checkpoint.contents import Checkpoint
from shoal.core import PAGE_TOKENS
from shoal.engine.rounds import Span
from shoal.engine.runner import Runner
from shoal.engine.self_check.comparison import Comparison
from shoal.engine.self_check.passes import Passes
from shoal.engine.self_check.versions import driver_version, installed
from shoal.errors import ShoalError
from shoal.kv.device.cache import KVCache
from shoal.progress import Progress
from shoal.quant.matrix import cdiv
from shoal.remembered import Remembered

_PASSED = Remembered("kernel-checks.json", version=1, most=64)
_STAGE = "Checking kernels on this card"
_LAYERS = 2  # in Laguna, a full layer with a dense MLP and a window layer with experts
_PAGES = 3  # more rows than a round can have, so that the prefill kernels run
_DISTINCT_TOKENS = 2  # few, since the reference dequantises every expert that a row chooses
# Widens the tolerances: learned weights cancel more than random ones, and a false alarm would stop
# start-up.
_SLACK = 2.0


def check_new_card(runner: Runner, checkpoint: Checkpoint, progress: Progress) -> None:
    """Call after warm-up and before any request. With several GPUs, each rank checks its shard."""
    entry = _entry(runner, checkpoint)
    if json.dumps(entry) in _PASSED.read():
        return
    progress(_STAGE, 0, 1)
    try:
        comparison = compare_first_layers(runner)
    except Exception as error:  # a check that could not run says nothing against the card
        logging.getLogger("shoal").warning(
            "The kernels could not be checked (%s: %.200s). Run `shoal doctor`.",
            type(error).__name__, error,
        )  # fmt: skip
        return
    finally:
        progress(_STAGE, 1, 1)
    if comparison.model_is_broken:
        logging.getLogger("shoal").warning(
            "The kernels could not be checked, since the weights of %s give NaN or infinity. "
            "Download or convert it again.", checkpoint.name,
        )  # fmt: skip
        return
    if comparison.wrong:
        name, finding = next(iter(comparison.wrong.items()))
        raise ShoalError(
            f"The kernel {name} gives wrong results on the {entry['card']}: its {finding}. "
            "Run `shoal doctor` and file a bug with its report. --device cpu uses no kernels."
        )
    _PASSED.update({json.dumps(entry): "passed"})


@torch.inference_mode()
def compare_first_layers(runner: Runner) -> Comparison:
    """Check a prefill and two rounds of the model's first layers, with its loaded weights.

    The passes use shapes that warm-up has compiled. Their small KV cache is allocated inside the
    workspace, so the check needs no memory beyond the plan.
    """
    comparison, config = Comparison(_SLACK), runner.capacity
    tokens = min(_PAGES * PAGE_TOKENS, config.chunk_tokens)
    pages, rng = cdiv(tokens, PAGE_TOKENS), random.Random(0)
    short, spec = runner.alone(), runner.target.spec
    short.target = copy(runner.target)
    # A single row's tail leads into the following layer, so that one is checked too.
    layers = _LAYERS + (_LAYERS - 1 in runner.target.stack.tails)
    short.target.spec = replace(spec, layers=spec.layers[:layers])
    short.target.stack = copy(runner.target.stack)
    short.target.stack.layers = runner.target.stack.layers[:layers]
    if spec.ranks > 1:  # other ranks may skip the check, so this one must not wait for them
        short.target.group = short.target.stack.group = runner.target.group.disconnected()
    kv = config.kv._replace(resident_pages=None)
    short.capacity = config._replace(slots=1, pool_pages=pages, chunk_tokens=tokens, kv=kv)
    with runner.in_workspace():
        short.cache = KVCache(
            short.target.spec, short.capacity, runner.ops, runner.device, zeroed=True
        )
    # The table repeats those few pages, so a round at a late position has cold pages to read.
    short.cache.assign(0, [page % pages for page in range(cdiv(config.context, PAGE_TOKENS))])
    text = rng.choices(rng.choices(range(spec.vocab), k=_DISTINCT_TOKENS), k=tokens)
    drafts = text[:3]
    start = min(kv.pattern.cold_from, config.context - len(drafts))
    passes = Passes(short, comparison, "in the model's first layers")
    with comparison.watching(runner.ops):
        passes.prefill(0, text, 0, tokens)
        passes.fill_page(0, 0)
        for rows in (4, 8):  # attention's blocks differ between these
            passes.round([Span(0, start, drafts)], rows=rows, drafts=None)
        # One row runs different kernels from several.
        passes.round([Span(0, start, drafts[:1])], rows=1, drafts=None)
    return comparison


def _entry(runner: Runner, checkpoint: Checkpoint) -> dict[str, str]:
    """The key under which a passed check is remembered: all that decides the compiled kernels."""
    encodings = sorted({tensor.encoding.name for tensor in checkpoint.tensors.values()})
    float16_sums = runner.target.stack.layers[0].attention.output.float16_sums
    choices = runner.capacity.kv.bits, bool(runner.expert_cache), float16_sums
    model = repr((checkpoint.spec, encodings, *choices))
    return {
        "card": torch.cuda.get_device_name(runner.device),
        "driver": driver_version() or "unknown",
        "torch": str(torch.__version__),
        "triton": installed("triton"),
        "shoal": __version__,
        "model": hashlib.sha256(model.encode()).hexdigest()[:16],
    }
