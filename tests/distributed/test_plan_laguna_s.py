"""What `shoal plan` says of Laguna S at full size, from its headers alone."""

import json
import re

import pytest

from shoal.cli import main
from shoal.synthetic import laguna
from shoal.synthetic.writer import ShardEntry, shard_entries, shard_header


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """Sparse files in the shapes of the 100 GB revision, whose last 8 layers' experts are BF16."""

    def widened(tensors, drafter):
        for entry in shard_entries(tensors, drafter):
            if not re.search(r"layers\.4[0-7]\.mlp\.experts\.\d+\.", entry.name):
                yield entry
            elif entry.name.endswith("_packed"):
                rows, words = entry.shape
                yield ShardEntry(entry.name.removesuffix("_packed"), "BF16", (rows, 8 * words))

    def write_headers(folder, shards, progress):
        for path, entries in shards.items():
            with path.open("wb") as file:
                file.truncate(file.write(shard_header(entries)) + sum(e.nbytes for e in entries))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(laguna, "shard_entries", widened)
        patch.setattr(laguna, "write_shards", write_headers)
        return laguna.write_s(tmp_path_factory.mktemp("s"))


def test_the_100_gb_revision_needs_an_expert_cache_or_more_cards(newest, capsys):
    model, drafter = newest
    nbytes = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    assert nbytes == pytest.approx(99.68e9, rel=1e-3)
    flags = f"plan -m {model} --draft {drafter} --vram 23.5GiB --ram 64GiB --gpus 4 --json"
    with pytest.raises(SystemExit):
        main(flags.split())
    assert 0.7 < json.loads(capsys.readouterr().out)["resident_share"] < 0.9
    for exchange, advice in (("nccl", "--gpus 8."), ("auto", "--gpus 5 --split layers.")):
        with pytest.raises(SystemExit) as ended:
            main([*flags.split(), "--expert-cache", "1024GiB", "--exchange", exchange])
        report = json.loads(capsys.readouterr().out)
        assert re.search(r"needs 25\.\d+ GiB of GPU memory", report["reason"])
        assert ended.value.code == 1 and f"such cards, with {advice}" in report["reason"]
