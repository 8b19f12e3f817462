import json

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


@pytest.mark.parametrize(
    ("reports", "earlier", "complaint"),
    [
        ([SPEED], [], "one from shoal bench context"),
        ([CONTEXT], [], "one from shoal bench context"),
        ([SPEED | {"figures": []}, CONTEXT], [], "incomplete"),
        ([SPEED, CONTEXT], {"lucebox": 1}, "not a list of results"),
        ([SPEED, CONTEXT], [{"engine": "x", "length": 1, "step_ms": "5"}], "not a list of results"),
    ],
)
def test_files_that_make_no_comparison_are_refused(chart, reports, earlier, complaint):
    assert complaint in " ".join(chart(reports, earlier).split())
