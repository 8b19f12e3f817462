"""Laguna and Llama against transformers."""

from dataclasses import replace
from functools import partial

import pytest

from tests.builders.folders import XS, S, write_laguna, write_llama
from tests.engine.support import started
from tests.models.comparison import Comparison, route_freely_only_last

CHUNK = 192
MODELS = {
    "xs": partial(write_laguna, heads=XS, layers=2),
    "s": partial(write_laguna, heads=S, layers=2),
    "deep": partial(write_laguna, layers=6, window=64, edit=route_freely_only_last),
    "llama": partial(write_llama, layers=2, width=576, heads=9, kv_heads=3, tied=True),
}


def short_chunks(plan):
    return replace(plan, capacity=plan.capacity._replace(chunk_tokens=CHUNK))


@pytest.fixture(scope="module", params=MODELS)
def comparison(request, device, tmp_path_factory):
    folder = MODELS[request.param](tmp_path_factory.mktemp(request.param))
    with started(folder, device, replan=short_chunks) as engine:
        yield Comparison(engine, folder, device)


def test_prefill_matches_either_side_of_every_boundary(comparison, record_property):
    rows = (1, 2, 9, 63, 64, 65, 128, 129, CHUNK + 1, 2 * CHUNK + 30)
    comparison.check_prefill(record_property, rows)


@pytest.mark.parametrize("prompt_tokens", [1, 120, CHUNK + 55])
def test_decoding_matches_across_windows_pages_and_rings(
    comparison, record_property, prompt_tokens
):
    comparison.check_decode(record_property, prompt_tokens, count=18)


def test_the_published_window_matches_over_chunks_of_the_default_size(
    device, tmp_path, record_property
):
    folder = write_laguna(tmp_path, layers=3, window=512, edit=route_freely_only_last)
    with started(folder, device, context=4352) as engine:
        comparison, tokens = Comparison(engine, folder, device), engine.runner.capacity.chunk_tokens
        comparison.check_prefill(record_property, [tokens + 200])
        comparison.check_decode(record_property, tokens + 125)
