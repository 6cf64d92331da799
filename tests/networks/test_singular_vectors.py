"""The recorded singular vectors agree with LAPACK's, with and without the range finder."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ketlearn.engine.network.interpreter import run_network_tape
from ketlearn.engine.network.recorder import TapeRecorder
from ketlearn.engine.network.singular_vectors import compute_singular_vectors
from ketlearn.runtime.simd import LANES
from ketlearn.runtime.threads import Workers

SPECTRA = {"decaying": 0.1 ** np.arange(6), "flat": np.full(6, 6**-0.5), "rank 2": [0.8, 0.6], "zero": [0.0]}


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(6, 9), (9, 6), (20, 30), (30, 20)])
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_images_are_orthogonal_with_the_leading_singular_values_as_lengths(dtype, shape, spectrum, rng):
    phase = 1j if dtype is complex else 1
    left, right = (np.linalg.qr(rng.normal(size=(size, len(spectrum), 2)) @ [1, phase]).Q for size in shape)
    matrix, recorder = (left * spectrum) @ right.T, TapeRecorder(dtype)
    tape = recorder.build_tape(compute_singular_vectors(recorder, recorder.add_constant(matrix, "row", "column"), 4))
    outputs = run_network_tape(tape, np.empty((1, 0, LANES)), Workers(1))[0, 0]
    vectors, images = (part.reshape(4, -1) for part in np.split(outputs, [4 * shape[1]]))
    assert_allclose(images, vectors @ matrix.T, atol=1e-12)
    assert_allclose(images.conj() @ images.T, np.diag(np.linalg.svdvals(matrix)[:4] ** 2), atol=1e-12)
