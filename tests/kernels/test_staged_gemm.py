"""Prefill's gemm with its weights staged in shared memory, and with the stream as its output."""

import pytest
import torch

from shoal.kernels.batch import DeferredMatmul
from shoal.kernels.gemm import launch_shapes
from shoal.kernels.gemm.arithmetic import plain_arithmetic
from shoal.kernels.gemm.launcher import listing
from shoal.kernels.runtime.nvrtc import MAX_SHARED_BYTES
from shoal.quant.encoding import Encoding
from tests.kernels.support import (
    GPU,
    activations,
    assert_near,
    counters,
    cuda,
    matrix_and_weights,
    randn,
)

ROWS, STAGED = 130, list(launch_shapes._STAGED_BYTES)


@pytest.mark.parametrize(
    "encoding", STAGED if GPU else [Encoding.Q6_K, Encoding.BF16], ids=lambda e: e.name
)
def test_staging_the_weights_changes_no_bit(encoding, monkeypatch):
    (matrix, weights), values = matrix_and_weights(encoding, 40, 512), randn(ROWS, 512)
    values[129, 300] = 1e6
    x = activations(values)
    with listing() as gemms:
        actual = cuda.matmul([matrix], x)
    problem = gemms[0].problem()
    shape = launch_shapes.shape_for(problem)
    assert shape.staged
    assert_near(actual, values.double() @ weights[0].double().T, 2e-3)
    monkeypatch.setitem(launch_shapes.chosen, problem, shape._replace(staged=False))
    assert torch.equal(cuda.matmul([matrix], x), actual)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("max_rows", launch_shapes.ROW_CLASSES[-2:])
def test_every_staged_shape_fits_an_rtx_cards_shared_memory(routed, max_rows):
    for encodings in ((first, second) for first in STAGED for second in STAGED):
        for bands in (16, 512):
            problem = launch_shapes.GemmProblem(
                encodings, bands, 2048, max_rows, routed, 1, False, False, False
            )
            shapes = launch_shapes.candidates(problem)
            assert max(shape.shared_bytes(problem) for shape in shapes) <= MAX_SHARED_BYTES


def test_a_chunks_projection_adds_to_the_stream_itself_except_in_calibration():
    (matrix, weights), values = matrix_and_weights(Encoding.Q4_K, 40, 256), randn(ROWS, 256)
    projection, stream = DeferredMatmul(matrix, activations(values)), randn(ROWS, 40)
    with listing() as gemms:
        summed, normed = cuda.project_onto(stream.clone(), projection, stream[0], 1e-6, counters())
        with plain_arithmetic():
            apart = cuda.project_onto(stream.clone(), projection, stream[0], 1e-6, counters())
    assert [gemm.epilogue.kind for gemm in gemms] == ["RESIDUAL", "FLOATS"]
    assert_near(summed, stream + values.double() @ weights[0].double().T, 2e-3)
    assert torch.equal(summed, apart[0])
    assert_near(normed.values(), apart[1].values(), 1e-3)
