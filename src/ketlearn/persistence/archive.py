"""The archive: a ZIP file of manifest.json, and the .npy and .qpy members that it names."""

import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any

from qiskit.providers import BackendV2

import ketlearn
from ketlearn.backends import Device
from ketlearn.backends.replacement import iter_devices
from ketlearn.errors import ResourceError
from ketlearn.files import open_atomic_writer
from ketlearn.persistence.backend_attachment import attach_backend
from ketlearn.persistence.codec import Decoder, Encoder
from ketlearn.persistence.migrations import FORMAT_VERSION
from ketlearn.persistence.schema import SchemaError
from ketlearn.runtime.memory import require_memory, resolve_memory_limit

_FORMAT_NAME = "ketlearn-model"
_MANIFEST_NAME = "manifest.json"


class _NewerFormatError(ValueError):
    """The archive's format version is above `FORMAT_VERSION`."""


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model, kernel or feature map. An existing file is replaced atomically.

    Parameters
    ----------
    model : estimator, kernel, feature map, noise or circuit
        Fitted or not. If `load` could not restore it exactly, ValueError is raised and nothing is written.
    path : str or path
        The file, by convention with the suffix ".ketlearn".

    Examples
    --------
    >>> import tempfile
    >>> from ketlearn.feature_maps import ZZMap
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(ZZMap(reps=3), f"{directory}/map.ketlearn")
    ...     load(f"{directory}/map.ketlearn")
    ZZMap(reps=3)
    """
    encoder = Encoder()
    try:
        model_node = encoder.encode(model)
    except SchemaError as error:
        raise ValueError(
            f"Cannot save {path}: {error}. Delete any attribute that you added, and refit if the last fit failed."
        ) from error
    manifest = {
        "format": _FORMAT_NAME,
        "version": FORMAT_VERSION,
        "written_by": ketlearn.__version__,
        "model": model_node,
    }
    members = {_MANIFEST_NAME: json.dumps(manifest, allow_nan=False).encode(), **encoder.members}
    with open_atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            # ZipInfo's default timestamp is constant, so equal models give identical files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def load(
    path: str | os.PathLike[str],
    backend: Any = None,
    *,
    max_cost: float | None = None,
    price: Mapping[str, float] | None = None,
    max_seconds: float | None = None,
    max_shots: int | None = None,
) -> Any:
    """Read what `save` wrote. No code from the file is run.

    Parameters
    ----------
    path : str or path
        A file that `save` wrote, in this release or an earlier one.
    backend : BackendV2 or ketlearn backend, optional
        A model that was fitted on a Device cannot run without one. A Qiskit backend goes into that Device,
        which keeps its shots and qubits. A ketlearn backend, such as `Simulator()`, replaces the model's own.
    max_cost : float, optional
        As for `Device`. Limits are not saved, so a Qiskit `backend` that may be billed needs one again.
    price : dict, optional
        As for `Device`.
    max_seconds : float, optional
        As for `Device`.
    max_shots : int, optional
        As for `Device`.

    Returns
    -------
    object
        The model, kernel or result that was saved.
    """
    limits = {"max_cost": max_cost, "price": price, "max_seconds": max_seconds, "max_shots": max_shots}
    limits = {name: value for name, value in limits.items() if value is not None}
    if limits and not isinstance(backend, BackendV2):
        raise ValueError(f"load takes {', '.join(limits)} only with a Qiskit backend. A Device has its own limits.")
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                model = _read_model(archive, path)
        except ResourceError, _NewerFormatError, KeyboardInterrupt, SystemExit:
            raise
        except SchemaError as error:
            raise ValueError(f"Cannot load {path}: its {error}.") from error
        except BaseException as error:  # Corrupt data can raise any exception, including a Rust panic in Qiskit.
            raise ValueError(f"{path} is damaged, or is not a ketlearn model: {error}") from error
    if backend is None:
        return model
    model = attach_backend(model, backend)
    for device in iter_devices(model):
        if limits and isinstance(device, Device):
            device.set_params(**limits)
    return model


def _read_model(archive: zipfile.ZipFile, path: str | os.PathLike[str]) -> Any:
    """Return the model that is stored in `archive`. `path` names the file in error messages."""
    unread_members = {member.filename: member for member in archive.infolist()}
    unpacked_bytes = sum(member.file_size for member in unread_members.values())
    require_memory(
        2 * unpacked_bytes, resolve_memory_limit(), f"Loading {path}", "Open it on a machine with more memory."
    )

    def read_member(name: str) -> bytes:
        # Each member is read once at most, so the decoded model cannot exceed the size that was checked.
        if name not in unread_members:
            raise ValueError(f"it lacks the member {name!r}")
        return archive.read(unread_members.pop(name))

    manifest = json.loads(read_member(_MANIFEST_NAME))
    if manifest["format"] != _FORMAT_NAME:
        raise ValueError(f"its format is {manifest['format']!r}")
    if manifest["version"] > FORMAT_VERSION:
        raise _NewerFormatError(
            f"{path} has format version {manifest['version']}, from a newer ketlearn; "
            f"this one reads up to version {FORMAT_VERSION}. Upgrade ketlearn."
        )
    if manifest["version"] < 1:
        raise ValueError(f"its version is {manifest['version']}")
    return Decoder(read_member, manifest["version"]).decode(manifest["model"])
