"""Products of one-qubit rotations, and derivatives by their angles. These take scalars or vectors.

A matrix of SU(2) is [[a, -conj(b)], [b, conj(a)]], so its first column determines it.
"""

from typing import Any

from ketlearn.engine.statevector.tape import X_AXIS, Y_AXIS
from ketlearn.runtime.jit import jit_internal


@jit_internal
def rotate_column(axis: int, cosine: Any, sine: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Return the column (a, b) after a rotation about `axis`. `cosine` and `sine` are those of half its angle."""
    if axis == Y_AXIS:
        return cosine * a - sine * b, sine * a + cosine * b
    mixing = sine * -1j
    if axis == X_AXIS:
        return cosine * a + mixing * b, mixing * a + cosine * b
    return (cosine + mixing) * a, (cosine - mixing) * b


@jit_internal
def backpropagate_rotation(axis: int, cosine: Any, sine: Any, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any, Any]:
    """Propagate `x`, `y` and `z`, the derivatives by X, Y and Z rotations just after a rotation about `axis`, back past
    it.

    Return the derivative by that rotation's angle, and the three derivatives just before it. They rotate like a Bloch
    vector. `cosine` and `sine` are those of the full angle.
    """
    if axis == X_AXIS:
        return x, x, cosine * y + sine * z, cosine * z - sine * y
    if axis == Y_AXIS:
        return y, cosine * x - sine * z, y, cosine * z + sine * x
    return z, cosine * x + sine * y, cosine * y - sine * x, z
