"""Read the user's circuit from an OpenQASM 3 or QPY file. Neither reader runs code from it."""

import contextlib
import io
import os
import re
from pathlib import Path

from qiskit import qasm3
from qiskit.circuit import QuantumCircuit

from ketlearn.errors import ResourceError
from ketlearn.extras import import_optional
from ketlearn.persistence.circuits import check_width, read_circuit

_QPY_MAGIC = b"QISKIT"
_REGISTER_PATTERN = re.compile(r"\b(?:(?:qu)?bit|[qc]reg\s+\w+)\s*\[\s*(\d{1,18})\s*\]")


def _locate_syntax_error(error: BaseException | None) -> str | None:
    """Return the line and token at which the QASM parser stopped, from `error` or one of its causes, or None."""
    if error is None:
        return None
    token = getattr(next(iter(error.args), None), "offendingToken", None)
    return (
        _locate_syntax_error(error.__cause__)
        if token is None
        else f"line {token.line} has an unexpected {token.text!r}"
    )


def _read_qasm(content: bytes) -> QuantumCircuit:
    """Parse `content`, OpenQASM 3 in UTF-8 or UTF-16. Raise ValueError with the position of any syntax error."""
    text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    if re.search(r"^\s*OPENQASM\s+2", text, re.MULTILINE):
        raise ValueError("it is OpenQASM 2, which has no inputs. Write it with qiskit.qasm3.dump")
    check_width(sum(map(int, _REGISTER_PATTERN.findall(text))))
    import_optional("qiskit_qasm3_import", "qasm")
    with contextlib.redirect_stderr(io.StringIO()) as parser_output:  # The parser prints where it stopped.
        try:
            return qasm3.loads(text)
        except Exception as error:
            raise ValueError(parser_output.getvalue().strip() or _locate_syntax_error(error) or str(error)) from None


def read_circuit_file(path: Path) -> QuantumCircuit:
    """Return the parameterized circuit in the file at `path`, without its final measurements.

    The first bytes determine the format: QPY or OpenQASM 3.
    """
    if not os.path.isfile(path):  # Unlike Path.is_file, this accepts a full program passed as the name.
        raise ValueError(
            f"There is no circuit file {str(path)[:200]!r}. Name an OpenQASM 3 or QPY file or, in Python, give a "
            "QuantumCircuit, a feature map or a kernel."
        )
    content = path.read_bytes()
    is_qpy = content.startswith(_QPY_MAGIC)
    try:
        circuit = read_circuit(content) if is_qpy else _read_qasm(content)
    except KeyboardInterrupt, SystemExit, ImportError, ResourceError:
        raise
    except BaseException as error:  # A corrupt QPY file can raise anything, even a Rust panic.
        format_name = "QPY" if is_qpy else "OpenQASM 3"
        raise ValueError(f"Cannot read {path.name} as {format_name}: {str(error).rstrip('.')[:300]}.") from None
    if not circuit.num_parameters:
        raise ValueError(
            f"The circuit in {path.name} has no parameters, so every row would give the same state. It needs one for "
            "each column, which OpenQASM 3 declares as `input float x0;`."
        )
    circuit.remove_final_measurements()
    return circuit
