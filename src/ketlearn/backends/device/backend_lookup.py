"""Open a backend by the name, limits and rates that commands take."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from ketlearn.backends.device.device import Device
from ketlearn.backends.device.providers.redaction import format_error
from ketlearn.backends.device.spending_limits import check_max_cost
from ketlearn.backends.device.twin import Twin
from ketlearn.backends.protocols import Backend
from ketlearn.backends.simulator import Simulator
from ketlearn.extras import import_optional

_RATE_PATTERN = re.compile(r"(\d*\.?\d+(?:e-?\d{1,2})?)/(second|shot|circuit)s?")


def parse_rates(prices: Sequence[str]) -> dict[str, float]:
    """Return `prices`, such as "1.6/second", as keyword arguments of `Cost.price`, such as {"per_second": 1.6}.

    Raise ValueError for a malformed rate or a repeated unit.
    """
    rates = {}
    for text in map(str, prices):
        match = _RATE_PATTERN.fullmatch(text.replace(" ", "").lower())
        if not match or f"per_{match[2]}" in rates:
            raise ValueError(
                f"--price takes rates like 1.6/second, 0.001/shot and 0.3/circuit, once each, not {text!r}."
            )
        rates[f"per_{match[2]}"] = float(match[1])
    return rates


def _normalize_fake_name(name: str) -> str:
    """Return `name` in lower case, without the prefix "fake", the suffix "v2" or punctuation."""
    return re.sub(r"^fake|[^a-z0-9]|v2$", "", name.lower())


def load_fake_backend(name: str) -> Any:
    """Return the Qiskit fake backend (an offline snapshot of an IBM device) called `name`, such as "fake_toronto" or
    "FakeTorontoV2". Raise ValueError if there is none.
    """
    fake_provider = import_optional("qiskit_ibm_runtime", "ibm").fake_provider
    classes = {
        _normalize_fake_name(class_name): cls
        for class_name, cls in vars(fake_provider).items()
        if getattr(cls, "backend_name", None)
    }
    key = _normalize_fake_name(name)
    if key not in classes:
        suggestions = ", ".join(f"fake_{match}" for match in difflib.get_close_matches(key, classes, cutoff=0))
        raise ValueError(f"There is no fake device {name!r}. The nearest are {suggestions}.")
    return classes[key]()


def _open_ibm_backend(name: str) -> Any:
    """Connect with the user's saved IBM account, and return the Qiskit backend `name`. Raise ConnectionError on any
    failure.
    """
    runtime = import_optional("qiskit_ibm_runtime", "ibm")
    try:
        return runtime.QiskitRuntimeService().backend(name)
    except Exception as error:  # Its message may quote credentials.
        raise ConnectionError(
            f"Could not open {name} ({format_error(error)}). Check the name, the connection, and the account saved "
            "by QiskitRuntimeService.save_account."
        ) from None


def open_backend(
    name: str | None,
    shots: int | None = None,
    max_shots: int | None = None,
    seed: int = 0,
    max_cost: float | None = None,
    prices: Sequence[str] = (),
) -> Backend | None:
    """Return the backend for the `--backend` option `name`, or None for the simulator without `shots`.

    "aer" and "ibm..." give a Device with the limits `max_shots` and `max_cost` and the rates `prices`, "fake..." gives
    a Twin, and "simulator" or None gives a Simulator. Only a name that starts with "ibm" uses the network.
    """
    name = (name or "simulator").strip().lower()
    if name in ("aer", "aer_simulator") or name.startswith("ibm"):
        limits: dict[str, Any] = {
            "max_shots": "auto" if max_shots is None else max_shots,
            "max_cost": check_max_cost(max_cost),
            "price": parse_rates(prices) or None,
        }
        backend = _open_ibm_backend(name) if name.startswith("ibm") else import_optional("qiskit_aer").AerSimulator()
        return Device(backend, shots or "auto", random_state=seed, **limits)
    if name != "simulator" and not name.startswith("fake"):
        raise ValueError(
            f"--backend must be simulator, aer, a twin such as fake_toronto or a device such as ibm_fez, not {name!r}."
        )
    for option, limit in (("--max-shots", max_shots), ("--max-cost", max_cost)):
        if limit is not None:
            raise ValueError(f"{option} limits what a device is sent, and nothing is sent with --backend {name}.")
    if name == "simulator":
        return None if shots is None else Simulator(shots, random_state=seed)
    return Twin(load_fake_backend(name), shots or "auto", random_state=seed)
