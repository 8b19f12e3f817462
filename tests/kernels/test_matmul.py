import pytest
import torch

from shoal.checkpoint.tensors import Encoding
from shoal.kernels.batch import Operand
from shoal.kernels.matrix import Experts
from tests.conftest import needs_gpu
from tests.kernels.support import (
    DEVICE,
    assert_near,
    batch_of,
    counters,
    matrix_and_weights,
    operand,
    randn,
    tuned,
    twins,
)

Q4_K, Q6_K, Q8_0, BF16 = Encoding.Q4_K, Encoding.Q6_K, Encoding.Q8_0, Encoding.BF16
every_encoding = pytest.mark.parametrize("encoding", Encoding, ids=lambda e: e.name)
FLOAT16 = 2e-3


@every_encoding
@pytest.mark.parametrize("rows", [1, 19, 130])
def test_a_product_is_that_of_the_decoded_weights(encoding, rows):
    (matrix, weights), x = matrix_and_weights(encoding, 40, 512), randn(rows, 512)
    expected = x.double() @ weights[0].double().T
    assert_near(twins.matmul([matrix], Operand(x)).sum(1), expected, 1e-5)
    assert_near(tuned.matmul([matrix], operand(x)).sum(1), expected, FLOAT16)


@pytest.mark.parametrize("encoding", [Encoding.Q4_0, BF16], ids=lambda e: e.name)
@pytest.mark.parametrize("rows", [3, 130])
def test_a_width_that_tiles_do_not_divide_is_masked(encoding, rows):
    (matrix, _), x = matrix_and_weights(encoding, 24, 288), randn(rows, 288)
    actual = tuned.matmul([matrix], operand(x)).sum(1)
    assert_near(actual, twins.matmul([matrix], Operand(x)).sum(1), FLOAT16)


@pytest.mark.parametrize("rows", [2, 130])
def test_matrices_of_different_encodings_stack(rows):
    sizes, x = {Q6_K: 32, Q4_K: 48, BF16: 9}, randn(rows, 512)
    stack = [matrix_and_weights(encoding, size, 512)[0] for encoding, size in sizes.items()]
    actual = tuned.matmul(stack, operand(x)).sum(1)
    assert_near(actual, twins.matmul(stack, Operand(x)).sum(1), FLOAT16)


@pytest.mark.parametrize("rows", [3, 130])
def test_swiglu_survives_inputs_and_outputs_beyond_float16(rows):
    (matrix, _), x = matrix_and_weights(Q4_K, 48, 256), randn(rows, 256)
    x[1, 7] = 1e6
    expected = twins.swiglu(matrix, Operand(x), 24, counters()).values()
    assert expected.abs().max() > 1e8
    assert_near(tuned.swiglu(matrix, operand(x), 24, counters()).values(), expected, 2 * FLOAT16)


def test_an_outlier_that_the_weights_ignore_costs_the_other_channels_nothing():
    (matrix, weights), x = matrix_and_weights(BF16, 16, 256), 1e-2 * randn(2, 256)
    matrix.bands[..., 7] = weights[..., 7] = 0
    x[:, 7] = 1e9
    assert_near(tuned.matmul([matrix], operand(x)).sum(1), x @ weights[0].T, FLOAT16)


def experts_of(routed, shared, rows, columns, count=3):
    matrices = matrix_and_weights(routed, rows, columns, count)[0]
    return Experts(matrices, matrix_and_weights(shared, rows, columns, seed=1)[0])


@pytest.mark.parametrize("rows", [1, 11, 130])
@pytest.mark.parametrize(
    ("routed", "shared"), [(Q4_K, Q4_K), (Q6_K, Q8_0), (BF16, BF16), (Encoding.INT4_G32, BF16)]
)
def test_each_row_meets_its_own_experts(routed, shared, rows):
    weights, x = experts_of(routed, shared, 48, 256), randn(rows, 256)
    routing = tuned.route(randn(rows, 1, 3), randn(3) / 10, 2, 2.5, batch_of((0, 0, rows)))
    actual = tuned.expert_swiglu(weights, operand(x), 24, routing, counters()).values()
    expected = twins.expert_swiglu(weights, Operand(x), 24, routing, counters()).values()
    assert_near(actual, expected, 3 * FLOAT16)
    pairs = randn(3 * rows, 256)
    actual = tuned.expert_matmul(weights, operand(pairs), routing)
    assert_near(actual, twins.expert_matmul(weights, Operand(pairs), routing), FLOAT16)


@every_encoding
def test_embedding_gives_the_decoded_rows(encoding):
    table, weights = matrix_and_weights(encoding, 40, 512)
    tokens = torch.tensor([0, 39, 17], dtype=torch.int32, device=DEVICE)
    assert torch.equal(twins.embed(table, tokens), weights[0, tokens])
    assert_near(tuned.embed(table, tokens), weights[0, tokens], FLOAT16)


@needs_gpu
@every_encoding
def test_a_row_has_the_same_bits_alone_and_beside_any_others(encoding):
    dense, x = [matrix_and_weights(encoding, 256, 2048)[0]], randn(128, 2048)
    weights, logits = experts_of(encoding, encoding, 64, 2048), randn(128, 1, 3)
    x[5, 100] = 1e6  # sends the rows beside it through the outlier pass

    def products(rows):
        part = operand(x[rows])
        batch = batch_of((0, 0, len(part.planes)))
        routing = tuned.route(logits[rows].clone(), x.new_zeros(3), 2, 1.0, batch)
        return tuned.matmul(dense, part), tuned.expert_matmul(weights, part, routing)

    alone = [torch.cat(each) for each in zip(*(products([i]) for i in range(128)), strict=True)]
    for rows in (4, 8, 16, 64, 128):
        for together, expected in zip(products(slice(rows)), alone, strict=True):
            assert torch.equal(together, expected[:rows])
