"""Validation of a backend's `mitigate`, `sampler_options` and `pass_manager`, and zero-noise extrapolation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from qiskit.passmanager import BasePassManager

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.experiment import Experiment, Register
from ketlearn.noise.calibration import DeviceNoise
from ketlearn.validation import check_choice, check_count, check_flag, check_instance, check_number, is_auto

# Richardson's weight for each factor on the noise. They cancel its linear and quadratic terms.
_RICHARDSON_WEIGHTS = {1: 15 / 8, 3: -10 / 8, 5: 3 / 8}
# The options with a known effect on shots and time. Any other could exceed a budget, or change the result format.
_ALLOWED_OPTIONS = {
    "twirling": ("enable_gates", "enable_measure", "num_randomizations", "shots_per_randomization", "strategy"),
    "dynamical_decoupling": (
        "enable",
        "sequence_type",
        "extra_slack_distribution",
        "scheduling_method",
        "skip_reset_qubits",
    ),
    "execution": ("rep_delay", "init_qubits"),
    "environment": ("job_tags", "log_level", "private"),
}
# Each pulse of a decoupling sequence, up to a phase. A "z" is a virtual rotation by pi, so "zx" is a Y pulse.
PULSES = {"XX": ("x", "x"), "XpXm": ("x", "zxz"), "XY4": ("x", "zx", "x", "zx")}
# IBM's rule for the shots of each twirled copy.
_MIN_TWIRL_SHOTS, _MAX_TWIRLS = 64, 32

UNSAVED_PASS_MANAGER = "unsaved"
"""The `pass_manager` of a saved Device that had one. Archives store this value, so it must not change."""

Options = dict[str, dict[str, Any]]


def _drop_unset_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `options` without entries that are None, empty, "auto", or unset in IBM's option classes."""
    nested = {
        name: _drop_unset_options(value) if isinstance(value, Mapping) else value for name, value in options.items()
    }
    return {
        name: value
        for name, value in nested.items()
        if not (
            value is None or value == {} or is_auto(value) or type(value).__name__ == "UnsetType" or name == "_VERSION"
        )
    }


def _parse_sampler_options(options: Any) -> Options:
    """Return the `sampler_options` value `options` as nested dictionaries, without unset entries. Raise ValueError for
    an unsupported or invalid option.
    """
    if hasattr(options, "model_dump"):  # IBM's client has two classes of that name.
        options = options.model_dump(exclude_defaults=True)
    elif is_dataclass(options) and not isinstance(options, type):
        options = asdict(options)
    check_instance("sampler_options", options, Mapping | None, "a dictionary, IBM's SamplerOptions or None")
    groups = _drop_unset_options(options or {})
    for group, value in groups.items():
        names = [f"{group}.{name}" for name in value] if isinstance(value, dict) else [group]
        if unknown := [name for name in names if name.partition(".")[2] not in _ALLOWED_OPTIONS.get(group, ())]:
            allowed = ", ".join(
                f"{allowed_group}.{name}"
                for allowed_group, allowed_names in _ALLOWED_OPTIONS.items()
                for name in allowed_names
            )
            raise ValueError(
                f"sampler_options cannot hold {unknown[0]}, since a job's shots and time must be known in advance. "
                f"Use shots, max_shots and max_seconds for those. It may hold {allowed}."
            )
    twirling, decoupling = groups.get("twirling", {}), groups.get("dynamical_decoupling", {})
    counts = [check_count(name, value) for name, value in twirling.items() if "randomization" in name]
    if len(counts) > 1:
        raise ValueError("Give num_randomizations or shots_per_randomization, not both: shots is their product.")
    for name, value in (*twirling.items(), *decoupling.items()):
        if name.startswith("enable"):
            check_flag(name, value)
    check_choice("sequence_type", decoupling.get("sequence_type", "XX"), PULSES)
    check_number("rep_delay", groups.get("execution", {}).get("rep_delay", 0), 0, 1)
    check_instance("job_tags", groups.get("environment", {}).get("job_tags", []), list, "a list of strings")
    return groups


class Mitigation(NamedTuple):
    """The validated `mitigate`, `sampler_options` and `pass_manager` of a backend, as one hashable value."""

    corrects_readout: bool = False
    extrapolates: bool = False
    options_json: str = "{}"
    pass_manager: Any = None

    @classmethod
    def from_params(cls, mitigate: Any, sampler_options: Any, pass_manager: Any) -> Mitigation:
        """Return a Mitigation from a backend's `mitigate`, `sampler_options` and `pass_manager`. Raise ValueError for
        an invalid value.
        """
        if isinstance(mitigate, str):
            check_choice("mitigate (if not True or False)", mitigate, ("readout", "zne"))
        if pass_manager == UNSAVED_PASS_MANAGER:
            raise ValueError(
                "This model's Device had a pass_manager, which is not saved, and without it other circuits would run. "
                "Give one with ketlearn.load(path, backend=Device(backend, pass_manager=...)). A Device without one "
                "uses ketlearn's transpilation."
            )
        check_instance("pass_manager", pass_manager, BasePassManager | None, "a Qiskit pass manager or None")
        options = json.dumps(
            _parse_sampler_options(sampler_options), sort_keys=True, default=lambda scalar: scalar.item()
        )
        corrects_readout = isinstance(mitigate, str) or check_flag('mitigate (if not "readout" or "zne")', mitigate)
        return cls(corrects_readout, mitigate == "zne", options, pass_manager)

    @property
    def options(self) -> Options:
        """The sampler options, by group and name."""
        return json.loads(self.options_json)

    def _get_option(self, group: str, name: str, default: Any = None) -> Any:
        """Return the sampler option `name` of `group`, or `default` if it is not set."""
        return self.options.get(group, {}).get(name, default)

    @property
    def variance_gain(self) -> float:
        """The factor by which zero-noise extrapolation multiplies the shot variance."""
        return sum(weight**2 for weight in _RICHARDSON_WEIGHTS.values()) if self.extrapolates else 1.0

    @property
    def error_gain(self) -> float:
        """The factor by which zero-noise extrapolation can multiply a bounded error of each result."""
        return sum(map(abs, _RICHARDSON_WEIGHTS.values())) if self.extrapolates else 1.0

    @property
    def twirls_gates(self) -> bool:
        """Whether two-qubit gates are Pauli-twirled."""
        return bool(self._get_option("twirling", "enable_gates"))

    @property
    def twirls_measurements(self) -> bool:
        """Whether measurements are twirled."""
        return bool(self._get_option("twirling", "enable_measure"))

    @property
    def pulses(self) -> tuple[str, ...]:
        """The dynamical decoupling sequence, or an empty tuple if decoupling is disabled."""
        is_enabled = self._get_option("dynamical_decoupling", "enable")
        return PULSES[self._get_option("dynamical_decoupling", "sequence_type", "XX")] if is_enabled else ()

    @property
    def adds_gates(self) -> bool:
        """Whether twirling or decoupling inserts gates after transpilation."""
        return self.twirls_gates or self.twirls_measurements or bool(self.pulses)

    def restrict_to_reservoirs(self) -> Mitigation:
        """Return the mitigation for a quantum reservoir: only readout correction and the "execution" and "environment"
        options, since gate noise is part of a reservoir's model.
        """
        job_options = {
            group: options for group, options in self.options.items() if group in ("execution", "environment")
        }
        return Mitigation(self.corrects_readout, options_json=json.dumps(job_options))

    def restrict_to_experiments(self, experiments: Sequence[Experiment]) -> Mitigation:
        """Return the mitigation that applies to `experiments`: `restrict_to_reservoirs()` if they run a quantum
        reservoir, and otherwise `self`.
        """
        is_reservoir = any(register.verbatim for experiment in experiments[:1] for register in experiment.registers)
        return self.restrict_to_reservoirs() if is_reservoir else self

    def adjust_calibration(self, noise: DeviceNoise) -> DeviceNoise:
        """Return the calibration `noise` with these options applied: `rep_delay`, and symmetric errors for twirled
        readout.
        """
        if self.twirls_measurements:
            noise = replace(noise, readout=tuple((sum(errors) / 2, sum(errors) / 2) for errors in noise.readout))
        rep_delay = self._get_option("execution", "rep_delay")
        return noise if rep_delay is None else replace(noise, rep_delay=float(rep_delay))

    def get_max_shots_per_copy(self, shots: int, limit: int | None) -> int | None:
        """Return the most shots for one submission of a circuit that needs `shots` in total, or None for no maximum.

        A circuit with more is submitted as several copies. `limit` is the provider's maximum. Each copy is twirled
        independently, so twirling lowers the result.
        """
        if not (self.twirls_gates or self.twirls_measurements):
            return limit
        n_twirls = self._get_option("twirling", "num_randomizations")
        default_shots = -(-shots // n_twirls) if n_twirls else max(_MIN_TWIRL_SHOTS, -(-shots // _MAX_TWIRLS))
        return min(self._get_option("twirling", "shots_per_randomization", default_shots), limit or shots)


@lru_cache(maxsize=32)
def _set_noise_factor(registers: tuple[Register, ...], noise_factor: int) -> tuple[Register, ...]:
    """Return copies of `registers` in which each native gate runs `noise_factor` times, to amplify its noise."""
    return tuple(register._replace(noise_factor=noise_factor) for register in registers)


def amplify_noise(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Return all `experiments` with their gate noise amplified by a factor of 1, then all by 3, then all by 5."""
    return [
        experiment._replace(registers=_set_noise_factor(experiment.registers, factor))
        for factor in _RICHARDSON_WEIGHTS
        for experiment in experiments
    ]


def extrapolate_to_zero_noise(results: Sequence[Floats]) -> list[Floats]:
    """Return each experiment's results at zero noise, from the `results` of `amplify_noise`.

    Richardson extrapolation is linear, so shot noise adds no bias.
    """
    experiment_count = len(results) // len(_RICHARDSON_WEIGHTS)
    weighted = [
        list(zip(_RICHARDSON_WEIGHTS.values(), results[k::experiment_count], strict=True))
        for k in range(experiment_count)
    ]
    return [sum((weight * values for weight, values in terms), 0 * terms[0][1]) for terms in weighted]
