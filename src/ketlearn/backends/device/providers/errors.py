"""Classify a provider's errors: whether a job was created, and whether resubmitting it can succeed."""

import re
import socket
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from qiskit.transpiler import TranspilerError

# From IBM's, IonQ's and Braket's error lists. IBM's 1305 is a timeout, and 1517 a mismatch with the target.
_PERMANENT_ERROR = re.compile(
    r"invalid|not valid|validation|too (long|large|many|deep)|maximum execution|\b(1305|1517)\b|not supported"
    r"|unsupported|exceeds|compil|transpil|NotEnoughQubits|Preflight|Complexity",
    re.IGNORECASE,
)
_SYSTEM_ERROR = re.compile(r"internal ?(server )?error|system error|\b9999\b", re.IGNORECASE)
_REJECTION_STATUS_CODES = {400, 401, 402, 403, 404, 413, 422}
_MAX_CAUSE_COUNT = 10


class PermanentJobError(ConnectionError):
    """A job failed, and is not resubmitted until the user calls `Device.abandon`."""


class ResultsDeletedError(Exception):
    """A job completed, and the provider no longer stores its results."""


class JobFailure(NamedTuple):
    """Why a job ended without results."""

    reason: str
    is_cancelled: bool = False
    billed_seconds: float | None = None
    """None if the provider has not reported them."""

    @property
    def is_system_error(self) -> bool:
        """Whether the provider attributes the failure to its own system."""
        return _SYSTEM_ERROR.search(self.reason) is not None

    @property
    def is_permanent(self) -> bool:
        """Whether the same job would fail again. IBM bills only the errors that it attributes to the job."""
        is_billed_error = bool(self.billed_seconds) and not self.is_cancelled
        return not self.is_system_error and (is_billed_error or _PERMANENT_ERROR.search(self.reason) is not None)


def is_job_failure_error(error: BaseException) -> bool:
    """Return whether `error` reports a failed job. IonQ's client raises where other clients return a status."""
    return "JobFail" in type(error).__name__


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the exceptions that caused it."""
    for _ in range(_MAX_CAUSE_COUNT):
        if error is None:
            return
        yield error
        error = error.__cause__ or getattr(error, "_cause", None) or error.__context__


def _get_http_status(error: BaseException) -> Any:
    """Return the HTTP status code of a botocore or requests `error`, or None."""
    response = getattr(error, "response", error)
    if isinstance(response, Mapping):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def is_rejection(error: BaseException) -> bool:
    """Return whether `error` shows that the provider rejected a job, and would reject it again."""
    if isinstance(error, NotImplementedError | TranspilerError):
        return True
    return any(_get_http_status(cause) in _REJECTION_STATUS_CODES for cause in _iterate_causes(error))


def is_undelivered(error: BaseException) -> bool:
    """Return whether `error` shows that a request was not processed: no connection, or HTTP 429."""
    return any(
        isinstance(cause, ConnectionRefusedError | socket.gaierror) or _get_http_status(cause) == 429
        for cause in _iterate_causes(error)
    )
