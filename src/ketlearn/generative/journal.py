"""Evaluations on disk: a header, then a line of "bits,cost" for each, written as soon as it is known."""

import os
import re
import time
from pathlib import Path

import numpy as np

from ketlearn.generative.evaluations import EvaluationHistory

VERSION = 1
_HEADER = b"# ketlearn evaluations, version %d\nbits,cost\n" % VERSION
_HEADER_PATTERN = re.compile(rb"# ketlearn evaluations, version (\d{1,9})\r?\n")
_LINE_PATTERN = re.compile(rb"([01]+),(-?(?:inf|\d+(?:\.\d+)?(?:e[-+]?\d+)?))")
_BITS_TO_DIGITS = bytes.maketrans(b"\0\1", b"01")
# An fsync costs more than a cheap evaluation, so a power cut may lose this many seconds of evaluations.
_SYNC_SECONDS = 0.1


class EvaluationJournal:
    """An append-only file of bit strings and their costs at `path`, from which a search can resume."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()  # The cost function may change the working directory.
        self._last_sync_time = time.monotonic()

    def _read_complete_lines(self) -> bytes:
        """Return the file's content without a last line truncated by a crash. An incomplete header counts as empty."""
        if not self.path.exists():
            return b""
        with self.path.open("rb") as file:
            start = file.read(2 * len(_HEADER))
            if _HEADER.startswith(start):
                return b""
            if not (header := _HEADER_PATTERN.match(start)):
                raise ValueError(f"{self.path} exists and is not a journal of evaluations. Choose another path.")
            if int(header[1]) > VERSION:
                raise ValueError(
                    f"{self.path} is a journal of version {int(header[1])}, and this ketlearn reads up to {VERSION}. "
                    "Upgrade ketlearn."
                )
            content = start + file.read()
        return content[: content.rfind(b"\n") + 1]

    def load_evaluations(self, evaluations: EvaluationHistory) -> int:
        """Add the file's records to `evaluations` and return their count. Create the file if it is missing or empty."""
        content, space = self._read_complete_lines(), evaluations.space
        strings, costs = [], []
        for line_number, line in enumerate(content.splitlines(), 1):
            if line_number == 1 or line in (b"", b"bits,cost"):
                continue
            if not (match := _LINE_PATTERN.fullmatch(line)):
                raise ValueError(f"Line {line_number} of {self.path} is not bits and a cost. Correct it or delete it.")
            if len(match[1]) != space.n_bits or space.cardinality not in (None, match[1].count(b"1")):
                raise ValueError(
                    f"Line {line_number} of {self.path} has {len(match[1])} bits and {match[1].count(b'1')} ones, "
                    "so it belongs to another problem. Choose another path."
                )
            strings.append(np.frombuffer(match[1], np.uint8) - ord("0"))
            costs.append(float(match[2]))
        evaluations.add_evaluations(strings, costs)
        with self.path.open("ab") as file:
            file.truncate(len(content))
            file.write(b"" if content else _HEADER)
        return len(costs)

    def append_evaluation(self, key: bytes, cost: float) -> None:
        """Append the bit string `key`, which holds one byte per bit, and its `cost` to the file."""
        with self.path.open("ab") as file:
            file.write(b"%s,%r\n" % (key.translate(_BITS_TO_DIGITS), cost))
            if time.monotonic() - self._last_sync_time > _SYNC_SECONDS:
                file.flush()
                os.fsync(file.fileno())
                self._last_sync_time = time.monotonic()
