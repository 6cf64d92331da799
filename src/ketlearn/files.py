"""Reading text and writing files safely."""

import contextlib
import glob
import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ketlearn.errors import ResourceError

if sys.platform != "win32":
    import fcntl


def check_file_size(path: Path, max_bytes: int, contents: str) -> None:
    """Raise ResourceError if the file or directory at `path` exceeds `max_bytes`.

    `contents` is a plural noun for the message.
    """
    size = sum(member.stat().st_size for member in (path.rglob("*") if path.is_dir() else [path]))
    if size > max_bytes:
        raise ResourceError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}. Use fewer {contents}.")


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of the UTF-8 file at `path`, without a byte-order mark. Raise ValueError if it is not UTF-8."""
    return decode_text(Path(path).read_bytes(), path)


def decode_text(content: bytes, path: str | os.PathLike[str]) -> str:
    """Decode `content` as `read_text` does, with universal newlines. `path` names the file in the error message."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start:,}). Save it with the UTF-8 encoding.") from None


def _delete_abandoned_temporary_files(target: Path) -> None:
    """Delete the temporary files for `target` that killed writers left.

    A running writer's file survives: it is locked or, on Windows, open and therefore undeletable.
    """
    for temporary_path in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context(temporary_path.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            temporary_path.unlink()


def _open_temporary_file(target: Path) -> BinaryIO:
    """Create, lock and return a uniquely named temporary file in the directory of `target`."""
    while True:
        file = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial").open("xb")
        if sys.platform != "win32":
            # On a file system without locks, no temporary file is deleted either.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
        if Path(file.name).exists():  # Another writer may have deleted it before it was locked.
            return file
        file.close()


@contextlib.contextmanager
def open_atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` only after it is completely written and synced to disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    _delete_abandoned_temporary_files(target)
    file = _open_temporary_file(target)
    temporary_path = Path(file.name)
    try:
        with file:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                # Windows cannot rename an open file. Elsewhere the lock must be held during the rename.
                file.close()
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
