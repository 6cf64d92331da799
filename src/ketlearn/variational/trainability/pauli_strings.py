"""Pauli strings encoded as integers: bit q is qubit q's X part, and bit n + q its Z part."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import xor

import numpy as np
from qiskit.quantum_info import PauliList, SparsePauliOp
from scipy.sparse import csr_array

from ketlearn.circuits.observables import extract_hermitian_terms

Terms = dict[int, float]
"""A traceless Hermitian operator, as the coefficient of each encoded string."""

_X_PARTS, _Z_PARTS = str.maketrans("IXYZ", "0110"), str.maketrans("IXYZ", "0011")


def extract_traceless_terms(operator: SparsePauliOp, name: str) -> Terms:
    """Return a dict from each integer-encoded Pauli string of the Hermitian `operator` to its coefficient.

    The identity term is omitted. `name` labels the operator in error messages.
    """
    n_qubits = operator.num_qubits
    axis_bits = {"X": 1, "Z": 1 << n_qubits, "Y": 1 + (1 << n_qubits)}
    return {
        sum(axis_bits[axis] << qubit for qubit, axis in zip(*string, strict=True)): coefficient
        for string, coefficient in extract_hermitian_terms(operator, name).items()
        if string.qubits
    }


def encode_symplectic(x_bits: np.ndarray, z_bits: np.ndarray) -> int:
    """Return the integer encoding of the Pauli string with the boolean arrays `x_bits` and `z_bits`."""
    return int.from_bytes(np.packbits(np.concatenate([x_bits, z_bits]), bitorder="little").tobytes(), "little")


def encode_label(label: str) -> int:
    """Return the integer encoding of a Qiskit Pauli `label`, such as "XIZ"."""
    return int(label.translate(_Z_PARTS) + label.translate(_X_PARTS), 2)


def decode_strings(strings: Sequence[int], n_qubits: int) -> PauliList:
    """Return the encoded `strings` on `n_qubits` qubits as a Qiskit `PauliList`."""
    n_bytes = -(-n_qubits // 4)
    packed = np.frombuffer(b"".join(string.to_bytes(n_bytes, "little") for string in strings), np.uint8)
    bits = np.unpackbits(packed.reshape(len(strings), n_bytes), axis=1, bitorder="little").astype(bool)
    return PauliList.from_symplectic(bits[:, n_qubits : 2 * n_qubits], bits[:, :n_qubits])


def _swap_x_and_z(string: int, n_qubits: int) -> int:
    """Return `string` with its X and Z bits exchanged.

    Another string anticommutes with `string` if it shares an odd number of bits with the result.
    """
    return string >> n_qubits | (string & (1 << n_qubits) - 1) << n_qubits


def list_set_bits(mask: int) -> list[int]:
    """Return the indices of the set bits of `mask`, highest first."""
    indices = []
    while mask:
        index = mask.bit_length() - 1
        indices.append(index)
        mask ^= 1 << index
    return indices


def compute_anticommutation_masks(strings: Sequence[int], n_qubits: int) -> list[int]:
    """Return a mask for each of `strings`, whose bit k is set if it anticommutes with `strings[k]`."""
    string_bits, masks_by_bit = list(map(list_set_bits, strings)), [0] * (2 * n_qubits)
    for k, bits in enumerate(string_bits):
        for bit in bits:
            masks_by_bit[bit - n_qubits] |= 1 << k  # An X part meets the Z part of its qubit, and the reverse.
    return [reduce(xor, map(masks_by_bit.__getitem__, bits), 0) for bits in string_bits]


def compute_string_closure(generators: Sequence[int], n_qubits: int, max_count: int) -> tuple[dict[int, int], bool]:
    """Return up to `max_count` Pauli strings of the Lie algebra of `generators`, and whether those are all.

    `generators` are distinct Pauli strings encoded as integers. The first result maps each string to the bit mask
    of the generators that it anticommutes with. A product's mask is the XOR of its factors' masks.
    """
    masks = compute_anticommutation_masks(generators, n_qubits)
    closure = dict(zip(generators[:max_count], masks, strict=False))
    queue = list(closure.items())
    for string, mask in queue:
        remaining = mask
        while remaining:
            k = remaining.bit_length() - 1
            remaining ^= 1 << k
            if (product := string ^ generators[k]) not in closure:
                if len(closure) == max_count:
                    return closure, False
                closure[product] = mask ^ masks[k]
                queue.append((product, mask ^ masks[k]))
    return closure, len(generators) <= max_count


class StringSpace:
    """An indexed list of encoded Pauli strings, which are the coordinates of operators."""

    def __init__(self, strings: Iterable[int], n_qubits: int) -> None:
        self.strings, self.n_qubits = list(strings), n_qubits
        self.index = {string: k for k, string in enumerate(self.strings)}

    def __len__(self) -> int:
        return len(self.strings)

    def to_vector(self, terms: Terms) -> np.ndarray:
        """Return the coefficient in `terms` of each string of this space. Other strings are ignored."""
        vector = np.zeros(len(self))
        for string, coefficient in terms.items():
            if string in self.index:
                vector[self.index[string]] = coefficient
        return vector

    def build_bracket_matrix(self, terms: Terms, columns: Sequence[int] | None = None, grow: bool = False) -> csr_array:
        """Return the matrix of B -> [G, B] / 2i in this space, where G is the Pauli sum `terms`.

        It has one column for each Pauli string whose index is in `columns` (default: all). A resulting string outside
        this space is appended to the space if `grow` is true, and otherwise dropped.
        """
        n_qubits, index = self.n_qubits, self.index
        sources = self.strings if columns is None else [self.strings[k] for k in columns]
        n_ys = [(string & string >> n_qubits).bit_count() for string in sources]
        entries, rows, entry_columns = [], [], []
        for left, coefficient in terms.items():
            swapped, z_part, left_ys = (
                _swap_x_and_z(left, n_qubits),
                left >> n_qubits,
                (left & left >> n_qubits).bit_count(),
            )
            for column, right in enumerate(sources):
                if (right & swapped).bit_count() & 1:
                    if (row := index.get(product := left ^ right)) is None:
                        if not grow:
                            continue
                        row = index[product] = len(index)
                        self.strings.append(product)
                    # The product is i ** power times a string, and the power is odd.
                    power = left_ys + n_ys[column] - (product & product >> n_qubits).bit_count()
                    entries.append(-coefficient if power + 2 * (z_part & right).bit_count() & 2 else coefficient)
                    rows.append(row)
                    entry_columns.append(column)
        positions = np.array([rows, entry_columns], np.int64)
        return csr_array((np.array(entries, float), tuple(positions)), shape=(len(self), len(n_ys)))
