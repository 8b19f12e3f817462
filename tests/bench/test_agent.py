import json

import pytest

from tests.bench.test_load import shoal_bench
from tests.builders.folders import write_drafter, write_laguna


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = write_laguna(folder / "target", layers=2, width=64, expert_width=32, dense_width=32)
    drafter = write_drafter(folder / "drafter", target, layers=1)
    model = f"agent --device cpu --context 512 -m {target} --draft {drafter} --cache-ram 64MiB"
    return f"{model} --turns 1 --new-tokens 70 --reply-tokens 2".split()


def test_turns_come_from_the_pool_the_host_and_after_a_restart_the_disk(flags, tmp_path):
    saved, chart, cache = tmp_path / "agent.json", tmp_path / "agent.svg", tmp_path / "cache"
    assert shoal_bench(*flags, "--tokens", 200, "--cache-dir", cache, "--json", saved) == 0
    turns = json.loads(saved.read_text())["turns"]
    assert [(turn["source"], turn["prompt_tokens"]) for turn in turns] == [
        ("cold", 200), ("pool", 272), ("host", 344), ("disk", 416),
    ]  # fmt: skip
    assert [turn["cached_tokens"][turn["source"]] for turn in turns[1:]] == [192, 256, 320]
    assert not any(cache.iterdir())
    assert shoal_bench("chart", saved, "--charts", chart) == 0 and "disk" in chart.read_text()


def test_a_conversation_that_would_outgrow_the_context_is_refused(flags, capsys):
    assert shoal_bench(*flags, "--tokens", 400) == 1
    assert "would reach 546 tokens, and the context is 512" in capsys.readouterr().err
