import json
from pathlib import Path

import pytest

from shoal.cli import main

OURS = {"Plain step, greedy": 1.11, "Whole round, 16 rows": 4.44, "Prefill of 4,096 tokens": 123}
SPEED = {
    "bench": "speed",
    "device": "A card",
    "synthetic": True,
    "figures": [{"name": name, "ms": ms} for name, ms in OURS.items()],
    "peer": {"name": "llama.cpp", "ms": {"Plain step, greedy": 3.33, "Verify only, 16 rows": 12.1}},
}
CONTEXT = {
    "bench": "context",
    "label": "defaults",
    "drafter": True,
    "lengths": [
        {"length": n, "prefill_s": s, "rounds": [{"rows": 1, "ms": 2}, {"rows": 16, "ms": 6}]}
        for n, s in ((261_120, 22.2), (1024, 0.0777))
    ],
}


@pytest.fixture
def chart(tmp_path, capsys):
    def run(reports, earlier):
        files = [tmp_path / f"{i}.json" for i in range(len(reports) + 1)]
        for file, contents in zip(files, [*reports, earlier], strict=True):
            file.write_text(json.dumps(contents))
        *saved, others = map(str, files)
        drawn = tmp_path / "peers.svg"
        with pytest.raises(SystemExit) as ended:
            main(["bench", "chart", *saved, "--earlier", others, "--charts", str(drawn)])
        return capsys.readouterr().err if ended.value.code else drawn.read_text()

    return run


def test_earlier_figures_are_marked_and_give_way_to_this_runs(chart):
    earlier = [
        {"engine": "llama.cpp", "length": "short", "step_ms": 9.87},
        {"engine": "lucebox", "length": 261_120, "prefill_s": 55.5, "note": "sees less"},
        {"engine": "lucebox", "length": 1024, "prefill_s": 0.666},
    ]
    drawn = chart([CONTEXT, SPEED], earlier)
    for text in ("1.11 ms", "0.123 s", "3.33 ms", "12.1 ms, no drafting", "22.2 s", "55.5 s"):
        assert f"<!-- {text} -->" in drawn
    assert "from an earlier run" in drawn and "sees less" in drawn and "synthetic" in drawn
    assert not any(f"<!-- {text} -->" in drawn for text in ("9.87 ms", "0.0777 s", "0.666 s"))


def test_the_manuals_figures_draw_without_a_report(chart):
    results = json.loads((Path(__file__).parents[2] / "docs/peers.json").read_text())
    drawn = chart([], results)
    for result in results:
        assert f"<!-- {result['step_ms']:.3g} ms -->" in drawn and result["engine"] in drawn
    assert "from an earlier run" not in drawn
    assert "none of shoal's" in chart([], [r for r in results if r["engine"] != "shoal"])


def test_each_model_is_compared_on_the_kind_of_round_that_its_peers_ran(chart):
    ms = {"Through LLM: plain step": 4.01, "Plain step, greedy": 3.99, "Whole round, 8 rows": 11.1}
    ms["Through LLM: round of 8 rows, own drafts"] = 7.77
    large = {"bench": "speed", "model_title": "Large"}
    large["figures"] = [{"name": name, "ms": each} for name, each in ms.items()]
    theirs = {"engine": "vLLM", "model": "Large", "length": "short", "round_ms": 11.3, "rows": 8}
    unmeasured = {"engine": "shoal", "model": "Large", "length": 190_002, "step_ms": 5.55}
    drawn = chart([SPEED, CONTEXT, large], [theirs | {"own_drafts": True}, unmeasured])
    for text in ("4.01 ms", "7.77 ms", "11.3 ms", "4.44 ms", "5.55 ms", "Large, 186K: plain step"):
        assert f"<!-- {text} -->" in drawn
    assert "<!-- 3.99 ms -->" not in drawn and "<!-- 11.1 ms -->" not in drawn
    assert "<!-- 11.1 ms -->" in chart([SPEED, CONTEXT, large], [theirs])


def test_the_manuals_earlier_figures_can_be_drawn(chart):
    earlier = json.loads((Path(__file__).parents[2] / "docs/peers.json").read_text())
    rounds = [{"rows": 1, "ms": 2}, {"rows": 8, "ms": 4}]
    context = CONTEXT | {"lengths": [{"length": 261_120, "prefill_s": 9, "rounds": rounds}]}
    drawn = chart([SPEED | {"model_title": "Laguna XS"}, context], earlier)
    assert all(engine in drawn for engine in ("lucebox", "llama.cpp", "vLLM"))


ROUND = {"engine": "x", "length": "short", "round_ms": 5}


@pytest.mark.parametrize(
    ("reports", "earlier", "complaint"),
    [
        ([SPEED], [], "one from shoal bench context"),
        ([CONTEXT], [], "one from shoal bench context"),
        ([SPEED | {"figures": []}, CONTEXT], [], "incomplete"),
        ([SPEED, SPEED, CONTEXT], [], "Leave one out"),
        ([SPEED, CONTEXT], [ROUND, ROUND | {"engine": "y", "rows": 8}], "Keep one kind"),
        ([SPEED, CONTEXT], {"lucebox": 1}, "not a list of results"),
        ([SPEED, CONTEXT], [{"engine": "x", "length": 1, "step_ms": "5"}], "not a list of results"),
    ],
)
def test_files_that_make_no_comparison_are_refused(chart, reports, earlier, complaint):
    assert complaint in " ".join(chart(reports, earlier).split())
