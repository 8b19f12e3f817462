"""A cache that a release wrote still opens. Never rewrite these folders: migrate, and add one."""

import shutil
from pathlib import Path

import pytest

from shoal.engine import fingerprints
from tests.builders.folders import write_drafter, write_laguna
from tests.engine.support import random_tokens, started
from tests.reuse.test_models import run

FORMATS = Path(__file__).with_name("formats")
PROMPT, SMALL = random_tokens(330), {"head_dim": 16, "dense_width": 32, "expert_width": 32}


def ask(tmp_path, cache, bits, times):
    model = write_laguna(tmp_path / "model", layers=2, width=64, window=16, **SMALL)
    drafter = write_drafter(tmp_path / "drafter", model, layers=1, head_dim=16)
    settings = {"kv_bits": bits, "attend": 256, "cache_ram": "64MiB", "cache_dir": cache}
    with started(model, "cpu", draft=drafter, **settings) as engine:
        return [run(engine, PROMPT, reuse=True, max_tokens=4) for _ in range(times)][-1]


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_format_1_resumes_with_the_reply_of_a_hit_in_memory(tmp_path, monkeypatch, bits):
    monkeypatch.setattr(fingerprints, "_identity", lambda path: path.name)
    shutil.copytree(FORMATS / "1", tmp_path / "cache/prefixes").chmod(0o700)
    (reply, cached), (expected, _) = (
        ask(tmp_path / "a", tmp_path / "cache", bits, 1),
        ask(tmp_path / "b", None, bits, 2),
    )
    assert cached == 320 and reply.tokens == expected.tokens
    own = [[row.logprob for row in each.logprobs] for each in (reply, expected)]
    assert own[0] == pytest.approx(own[1], abs=1e-3)
