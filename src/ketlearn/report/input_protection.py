"""Check that no output of a study would replace one of its input files."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

lazy from ketlearn.backends import Device
lazy from ketlearn.backends.replacement import iter_devices


def collect_input_paths(*inputs: Any) -> list[Path]:
    """Return the absolute path of each of `inputs` that is a path, and of the journal of each `Device` among the rest.

    An input may be None, a DataFrame, a circuit, a kernel or a backend.
    """
    paths = []
    for value in inputs:
        if isinstance(value, str | os.PathLike):
            paths.append(Path(value))
        elif value is not None:
            devices = [backend for backend in iter_devices(value) if isinstance(backend, Device)]
            paths += [device.journal_path for device in devices if device.journal_path is not None]
    return [path.absolute() for path in paths]


def _list_input_files(input_paths: Sequence[Path], output_names: Collection[str]) -> Iterator[Path]:
    """Expand each directory to its files, except those in `output_names`, which an earlier run may have left there."""
    for path in input_paths:
        if path.is_dir():
            yield from (member for member in path.rglob("*") if member.name not in output_names)
        else:
            yield path


def check_inputs_preserved(output_directory: Path, output_names: Collection[str], input_paths: Sequence[Path]) -> None:
    """Raise ValueError if one of the files `output_names` in `output_directory` is an input, or is linked to one.

    Files are compared by identity, so symbolic links, hard links and case-insensitive names all count.
    """
    for name in output_names:
        output_path = (output_directory / name).resolve()
        if not output_path.exists():
            continue
        for input_path in _list_input_files(input_paths, output_names):
            if input_path.exists() and input_path.samefile(output_path):
                raise ValueError(
                    f"Writing {output_directory / name} would overwrite the input {input_path}. "
                    "Choose another output directory."
                )
