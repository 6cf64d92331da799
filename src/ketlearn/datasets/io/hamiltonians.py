"""Hamiltonians as sums of Pauli strings: a reader, and one small molecule."""

import math
import os
import re

from qiskit.quantum_info import SparsePauliOp

from ketlearn.files import read_text

_NUMBER = r"(?P<number>[-+]? ?(?:\d+[.,]?\d*|[.,]\d+)(?:E[-+]?\d+)?)"
_PAULI_STRING = r"(?P<word>[IXYZ]+)"
_SEPARATOR = r"[\s,;|*]+"
_TERM_PATTERNS = [re.compile(_NUMBER + _SEPARATOR + _PAULI_STRING), re.compile(_PAULI_STRING + _SEPARATOR + _NUMBER)]
_MISTYPED_PAULI_STRING = r"[IXYZ]*\w?[IXYZ]*"
# A line is never skipped as a title if it starts with a decimal number, has a Pauli string, or is nearly a term.
_TERM_LIKE_PATTERN = re.compile(
    rf"^\(?[-+]?\d*[.,]\d|\b[IXYZ]{{2,}}\b|^[-+]?\d[\dE+-]*{_SEPARATOR}\S+$"
    rf"|^{_MISTYPED_PAULI_STRING}{_SEPARATOR}\(?{_NUMBER}\S*$"
)


def read_hamiltonian(path: str | os.PathLike[str]) -> SparsePauliOp:
    """Read a Hamiltonian from a text file.

    Each line holds a real coefficient and a Pauli string, such as `-0.22 IIZI`, and `#` starts a comment. In the file,
    the leftmost letter is qubit 0. That is the reverse of a Qiskit label.

    Parameters
    ----------
    path : str or path
        The file.

    Returns
    -------
    SparsePauliOp
        The sum of the terms.
    """
    terms: list[tuple[str, float]] = []
    decimal_marks: set[str] = set()
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        text = line.partition("#")[0].upper().replace('"', "").replace("\u2212", "-").strip().strip(",; \t")
        term_match = next((match for pattern in _TERM_PATTERNS if (match := pattern.fullmatch(text))), None)
        if term_match is None:
            if text and (terms or _TERM_LIKE_PATTERN.search(text)):
                raise ValueError(
                    f"Line {line_number} of {path} is not a real number and a word of I, X, Y, Z: {line[:80]!r}."
                )
            continue
        pauli_string, coefficient = term_match["word"], float(term_match["number"].replace(",", ".").replace(" ", ""))
        decimal_marks |= set(term_match["number"]) & {".", ","}
        if len(decimal_marks) > 1:  # One of them may group thousands.
            raise ValueError(
                f"Line {line_number} of {path} has another decimal mark than earlier lines: {line[:80]!r}."
            )
        if not math.isfinite(coefficient):
            raise ValueError(f"The coefficient on line {line_number} of {path} is too large.")
        if terms and len(pauli_string) != len(terms[0][0]):
            raise ValueError(
                f"Line {line_number} of {path} has {len(pauli_string)} letters, but the first term has "
                f"{len(terms[0][0])}."
            )
        terms.append((pauli_string[::-1], coefficient))
    if not terms:
        raise ValueError(f"{path} holds no terms. A line needs a coefficient and a Pauli string, such as -0.22 IIZI.")
    return SparsePauliOp.from_list(terms)


def hydrogen() -> SparsePauliOp:
    """Return the Hamiltonian of H2 at 0.7414 angstrom, in the STO-3G basis and the Jordan-Wigner encoding.

    Returns
    -------
    SparsePauliOp
        Fifteen terms on four qubits, in hartree.

    Examples
    --------
    >>> import numpy as np
    >>> round(float(np.linalg.eigvalsh(hydrogen().to_matrix())[0]), 8)
    -1.13727017
    """
    strings_by_coefficient = {
        -0.098863969335: "IIII",
        0.171197749034: "IIIZ IIZI",
        -0.222785930404: "IZII ZIII",
        0.168622191589: "IIZZ",
        0.174348441856: "ZZII",
        0.120544822053: "IZIZ ZIZI",
        0.165867024106: "IZZI ZIIZ",
        0.045322202053: "XYYX YXXY",
        -0.045322202053: "XXYY YYXX",
    }
    return SparsePauliOp.from_list(
        [
            (pauli_string, coefficient)
            for coefficient, pauli_strings in strings_by_coefficient.items()
            for pauli_string in pauli_strings.split()
        ]
    )
