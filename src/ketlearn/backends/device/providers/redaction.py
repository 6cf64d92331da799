"""Remove credentials from a provider's error messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = r"token|secret|password|api[-_ ]?key|access[-_ ]?key|credential|authorization|signature"
_SECRET_PATTERN = re.compile(
    r"\b[a-z][a-z0-9+]*://\S+|\b(?:crn|arn):\S+|\b(?:bearer|apikey) +\S+"
    rf"|(?:{_SECRET_NAME})\w*['\"]?\s*[:=]\s*['\"]?(?:(?:bearer|basic|apikey) +)?[^\s'\",]+"
    r"|(?=[\w+/-]*\d)[\w+/-]{20,}=*",
    re.IGNORECASE,
)
_CONTAINER_NAME = re.compile(r"service|provider|client|account|session|credentials|headers|device", re.IGNORECASE)
_MAX_MESSAGE_LENGTH = 600


def is_secret_name(name: str) -> bool:
    """Return whether an attribute or key called `name` may contain a credential."""
    return re.search(_SECRET_NAME, name, re.IGNORECASE) is not None


def _find_secrets(container: Any, max_depth: int = 4) -> Iterator[str]:
    """Yield the credentials in `container`, and in the clients and sessions that it references."""
    attributes = container if isinstance(container, Mapping) else getattr(container, "__dict__", {})
    for name, value in list(attributes.items()):
        if isinstance(value, str):
            if value and is_secret_name(str(name)):
                yield value
        elif max_depth and _CONTAINER_NAME.search(str(name)):
            yield from _find_secrets(value, max_depth - 1)


def redact_credentials(text: str, backend: Any = None) -> str:
    """Return `text` on one line, truncated, without the credentials of `backend`, URLs or key-like strings."""
    for secret in _find_secrets(backend):
        text = text.replace(secret, "[hidden]")
    text = _SECRET_PATTERN.sub("[hidden]", text[: 20 * _MAX_MESSAGE_LENGTH])
    text = " ".join(text.split()).rstrip(".")
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:_MAX_MESSAGE_LENGTH]} [...]"


def format_error(error: BaseException, backend: Any = None) -> str:
    """Return the type and the redacted message of `error`."""
    # IonQ's `str(error)` appends the response headers, so its `message` attribute takes precedence.
    message = redact_credentials(str(getattr(error, "message", None) or error), backend)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
