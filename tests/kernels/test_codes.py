import pytest
import torch

from shoal.config import Attend
from shoal.kernels.batch import PagedKV
from shoal.kernels.kv_quant import reference as kv_quant_reference
from shoal.kv.config import KVConfig
from tests.kernels.paged import PAGE, filled, random_entries
from tests.kernels.support import DEVICE, assert_near, batch_of, cuda, reference

SELECTING = Attend(256, 256)


def read_back(layer, pages):
    return kv_quant_reference.read(layer.cold, layer.cold.table[0, :pages].long())


@pytest.mark.parametrize(
    ("bits", "apart", "error"), [(4, 0.04, 0.2), (8, 0.012, 0.02), (16, 1e-9, 1e-9)]
)
@pytest.mark.parametrize("dim", [32, 80, 128])
def test_a_sealed_page_is_its_reference_and_close_to_what_was_written(bits, apart, error, dim):
    entries, policy = random_entries(5, dim), KVConfig(bits, SELECTING, resident_pages=2)
    ours, expected = (filled(policy, entries, ops=ops) for ops in (cuda, reference))
    by_page = [t.flatten(0, 2) for t in (read_back(ours, 5), read_back(expected, 5), entries)]
    assert_near(by_page[0], by_page[1], apart)  # the interpreter truncates a bfloat16 scale
    assert_near(by_page[0], by_page[2], error)
    frames = ours.cold.table[0].long()
    indexed = [
        kv_quant_reference.decode_keys(x.cold.keys[:, frames], 4, x.cold) for x in (ours, expected)
    ]
    assert_near(*indexed, 0.03)


def test_a_coded_key_keeps_its_product_with_itself():
    entries = random_entries(1, 128)
    values = entries[1].float()
    products = (read_back(filled(KVConfig(4), entries, ops=cuda), 1)[1] * values).sum(-1)
    torch.testing.assert_close(products, values.square().sum(-1), rtol=0.01, atol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_page_of_equal_keys_and_zero_values_comes_back(bits):
    entries = torch.zeros(2, 2, 1, PAGE, 64, dtype=torch.bfloat16, device=DEVICE)
    entries[0] = 3
    assert torch.equal(read_back(filled(KVConfig(bits), entries, ops=cuda), 1), entries.float())


@pytest.mark.parametrize(("start", "rows", "filled_pages"), [(70, 130, [1, 2]), (64, 63, [])])
def test_a_chunk_quantises_the_pages_that_it_filled_and_no_others(start, rows, filled_pages):
    old, new = random_entries(5, 32), random_entries(5, 32)
    layer = filled(KVConfig(16, SELECTING), old, old)
    table = torch.arange(5, dtype=torch.int32, device=DEVICE).repeat(2, 1)
    table[0] = 0
    cuda.quantise_chunk(PagedKV(new, table), layer.cold, batch_of((1, start, rows), dead=70))
    assert torch.equal(read_back(layer, 5), old.float())
    old[:, :, filled_pages] = new[:, :, filled_pages]
    assert torch.equal(kv_quant_reference.read(layer.cold, layer.cold.table[1].long()), old.float())
