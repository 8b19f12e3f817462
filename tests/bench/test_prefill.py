import json
import statistics

import pytest

from shoal.bench import prefill
from tests.bench.test_load import shoal_bench
from tests.builders.folders import write_laguna


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = write_laguna(tmp_path_factory.mktemp("model"), layers=2, width=64, expert_width=32)
    return f"prefill --device cpu --context 2k -m {model} --cache-ram 64MiB --repeats 3".split()


def measured(flags, folder, more):
    assert shoal_bench(*flags, *more.split(), "--json", folder / "prefill.json") == 0
    return json.loads((folder / "prefill.json").read_text())["prompts"]


def test_cold_prompts_reuse_nothing_and_turns_read_only_their_end(flags, tmp_path, capsys):
    rows = measured(flags, tmp_path, "--lengths 200,1400,4k --cached 1100 --new-tokens 128")
    assert [(row["kind"], row["tokens"], len(row["runs"])) for row in rows] == [
        ("first", 64, 1), ("cold", 200, 3), ("cold", 1400, 3), ("turn", 128, 3),
    ]  # fmt: skip
    *cold, turn = rows
    assert all(run["read_tokens"] == row["tokens"] for row in cold for run in row["runs"])
    assert [run["cached_tokens"] for run in turn["runs"]] == [1088, 1216, 1344]
    assert turn["first_token_s"] == statistics.median(run["seconds"] for run in turn["runs"])
    assert "128 new tokens on 1,100" in capsys.readouterr().out


@pytest.mark.parametrize(("length", "reused"), [(1400, 1024), (200, 0)])
def test_a_slow_prompt_is_read_once_and_the_turns_start_from_it_if_it_is_long_enough(
    flags, tmp_path, monkeypatch, length, reused
):
    waits, wait = [], prefill._wait

    def slow(llm, prompt):
        waits.append(wait(llm, prompt))
        return waits[-1]._replace(seconds=prefill.REPEAT_SECONDS)

    monkeypatch.setattr(prefill, "_wait", slow)
    measured(flags, tmp_path, f"--lengths {length} --cached 1100 --new-tokens 100")
    assert [each.cached_tokens for each in waits] == [0, 0, reused, 1088]


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ("--cached 1k", "would reach 2,525 tokens, and the context is 2,048"),
        ("--cached 1k --cache-ram 0", "--cached needs reuse"),
        ("--lengths 2k", "Raise --context"),
    ],
)
def test_what_cannot_be_measured_is_refused(flags, capsys, more, complaint):
    assert shoal_bench(*flags, *more.split()) == 1
    assert complaint in capsys.readouterr().err
