"""The classes that a model archive can hold, and the fields that each one stores.

A key of `CLASS_FIELDS` is a class's public name without "ketlearn.". Its value lists field names:

- `name` is always stored: a constructor parameter, or a field of a dataclass or named tuple.
- `name_` is a fitted attribute. An estimator stores either all of its fitted attributes or none.
- `name?` is optional.

To add a required field, add a row to `migrations.ADDED_FIELDS`, which gives older archives a value for it and extends
this schema. To rename a field, edit it here and add a row to `migrations.RENAMED_FIELDS`. A new class or a new
optional field needs only an entry here.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ketlearn.persistence.migrations import list_added_fields

# scikit-learn or `ketlearn fit` may set these on any estimator.
_COMMON_OPTIONAL_FIELDS = frozenset({"n_features_in_", "feature_names_in_", "_sklearn_output_config", "target_name_"})
_SEED_COUNTERS = "_calls? _epoch?"
_GRAM_MODEL = "kernel_ basis_ basis_measurements_ n_measured_rows_ n_entries_ usage_ simulation_error_?"
_KERNEL_MODEL = f"{_GRAM_MODEL} scaler_ plan_ scoring_ n_landmarks_ coefficients_"

CLASS_FIELDS = {
    "amplitude.Estimate": "estimate low high oracle_calls classical_calls",
    "amplitude.MDPSolution": "policy values q_values oracle_calls classical_calls plain_classical_calls",
    "amplitude.Maximum": "index value oracle_calls classical_calls",
    "amplitude.NewtonResult": "x error_bound iterations oracle_calls classical_calls break_even_rows",
    "amplitude.QAELinearRegression": (
        "epsilon random_state delta break_even_rows_ classical_calls_ coef_ coef_error_ error_bound_ intercept_ "
        "intercept_error_ oracle_calls_"
    ),
    "amplitude.QAELogisticRegression": (
        "epsilon random_state alpha delta break_even_rows_ classes_ classical_calls_ coef_ error_bound_ intercept_ "
        "n_iter_ oracle_calls_"
    ),
    "backends.Cost": "circuits shots jobs seconds",
    "backends.Device": (
        "backend shots journal max_shots random_state qubits mitigate max_width window max_seconds sampler_options "
        "pass_manager fisher_protocol shadows"
    ),
    "backends.DeviceState": "inputs",
    "backends.FisherForm": "metric centered",
    "backends.NetworkState": "tensors layout bond error discarded digest? inputs? origin? checkpoints?",
    "backends.NominalDevice": "shots n_qubits max_seconds",
    "backends.Plan": "design shots cost loss exact_loss ties window trials kernel_variant",
    "backends.SimulatedState": "vectors layout",
    "backends.Simulator": f"shots noise random_state n_jobs max_memory tolerance precision {_SEED_COUNTERS}",
    "backends.Trial": "design shots cost loss",
    "backends.Twin": (
        "device shots qubits mitigate random_state n_jobs max_memory tolerance max_seconds sampler_options "
        f"pass_manager fisher_protocol shadows idle_decay {_SEED_COUNTERS}"
    ),
    "certification.IdentityResult": (
        "identical statistic copies copies_drawn threshold variance method approximate sampler"
    ),
    "certification.Moments": "mean variance",
    "datasets.ColumnEncoding": "method outputs fill categories codes day_first",
    "datasets.LogTargetRegressor": "regressor offset regressor_",
    "datasets.Market": "names returns covariance notes history dates periods_per_year",
    "datasets.MoleculeGraphs": "column elements_",
    "datasets.TableEncoder": "max_categories task day_first random_state columns_",
    "feature_maps.AlternatingMap": "layers n_qubits scale weights random_state",
    "feature_maps.AmplitudeMap": "copies",
    "feature_maps.BasisMap": "",
    "feature_maps.CircuitMap": "circuit inputs weights scale",
    "feature_maps.DiscreteLogMap": "prime generator k",
    "feature_maps.ForrelationMap": "n_qubits",
    "feature_maps.HardwareEfficientMap": "layers n_qubits scale weights random_state",
    "feature_maps.HeisenbergMap": "steps time scale weights random_state",
    "feature_maps.IQPMap": "encoding single reps entanglement scale",
    "feature_maps.LatticeMap": "coupling layers n_qubits angle scale weights random_state",
    "feature_maps.ProductMap": "axes scale",
    "feature_maps.QRACMap": "bits_per_qubit",
    "feature_maps.StateMap": "circuit weights random_state",
    "feature_maps.TensorProductMap": "layers n_qubits scale weights random_state",
    "feature_maps.ZZMap": "reps entanglement scale",
    "generative.BornMachine": "bond_dimension cardinality n_sweeps step random_state bonds_ tensors_",
    "generative.Result": "x fun nfev strings costs",
    "graphs.EvolutionKernel": (
        "hamiltonian pulses times mu feature fields bin_width shots detection_errors max_qubits random_state n_jobs "
        f"{_SEED_COUNTERS}"
    ),
    "graphs.GraphClassifier": (
        "hamiltonian depth feature n_trials C scoring shots detection_errors max_qubits random_state n_jobs bins_ "
        "classes_ kernel_ needs_labels_ needs_weights_ svm_ trial_errors_"
    ),
    "graphs.GraphRegressor": (
        "hamiltonian depth feature n_trials C scoring shots detection_errors max_qubits random_state n_jobs bins_ "
        "centre_ kernel_ needs_labels_ needs_weights_ spread_ svm_ trial_errors_"
    ),
    "graphs.Histograms": "values first",
    "graphs.JensenShannonSimilarity": "shots",
    "graphs.Rydberg": "omega c6 spacing",
    "kernels.AlignedKernel": "kernel",
    "kernels.BoundedScaler": "bound column_scales mean_ scale_",
    "kernels.Calibration": "gram projection",
    "kernels.Concentration": "mean variance shots is_concentrated better_scale",
    "kernels.ConcentrationScan": "table decay",
    "kernels.ConstantKernel": "value",
    "kernels.DualQSVC": (
        "kernel C scoring class_weight probability standardize n_landmarks calibration backend random_state "
        f"{_KERNEL_MODEL} C_ classes_ intercept_ offsets_ temperature_ validation_loss_"
    ),
    "kernels.ExponentialKernel": "kernel gamma",
    "kernels.FidelityKernel": "feature_map backend protocol mitigation",
    "kernels.FisherKernel": "feature_map backend centered term_weights information protocol_?",
    "kernels.FourierSpectrum": "frequencies coefficients outside error",
    "kernels.GeneralizationBound": "c1 c2 ideal noise least_shots",
    "kernels.KernelSearch": "families feature_map column_scales thorough entangled",
    "kernels.KernelTransformer": f"kernel n_landmarks random_state calibration backend {_GRAM_MODEL} projection_",
    "kernels.MinimumAccuracy": "accuracy splits shuffled n_paulis",
    "kernels.Moments": "mean variance",
    "kernels.PegasosQSVC": (
        f"kernel C n_steps class_weight standardize backend random_state {_KERNEL_MODEL} C_ classes_ intercept_"
    ),
    "kernels.PowerKernel": "kernel exponent",
    "kernels.PrecomputedKernel": "gram",
    "kernels.ProductKernel": "k1 k2",
    "kernels.ProjectedKernel": "feature_map gamma backend observables",
    "kernels.QGPC": (
        f"kernel amplitude standardize calibration backend random_state {_KERNEL_MODEL} amplitudes_ cholesky_ "
        "classes_ log_marginal_likelihood_value_ mean_diagonal_ projection_ root_precisions_"
    ),
    "kernels.QGPR": (
        f"kernel alpha normalize_y standardize calibration backend random_state {_KERNEL_MODEL} amplitude_ cholesky_ "
        "has_fitted_noise_ intercept_ log_marginal_likelihood_value_ mean_diagonal_ noise_ projection_"
    ),
    "kernels.QKRR": (
        f"kernel alpha standardize n_landmarks calibration backend random_state {_KERNEL_MODEL} C_ alpha_ intercept_ "
        "validation_loss_"
    ),
    "kernels.QOneClassSVM": (
        f"kernel nu standardize calibration backend {_GRAM_MODEL} coefficients_ intercept_ offset_ plan_ scaler_"
    ),
    "kernels.QSVC": (
        "kernel C scoring class_weight probability standardize n_landmarks calibration backend random_state "
        f"{_KERNEL_MODEL} C_ classes_ intercept_ offsets_ temperature_ validation_loss_"
    ),
    "kernels.QSVR": (
        f"kernel C scoring epsilon standardize n_landmarks calibration backend random_state {_KERNEL_MODEL} C_ "
        "intercept_ validation_loss_"
    ),
    "kernels.QuantumFeatures": "feature_map observables backend feature_map_ n_qubits_",
    "kernels.RBFKernel": "gamma",
    "kernels.ScaledKernel": "kernel factor",
    "kernels.Split": "label pauli threshold side accuracy",
    "kernels.SumKernel": "k1 k2",
    "kernels.TrainingCost": "method executions circuits formula",
    "kernels.TruncatedFidelityKernel": "feature_map max_bond backend",
    "noise.AmplitudeDamping": "gamma excited",
    "noise.AsWritten": "",
    "noise.BitFlip": "p",
    "noise.BuiltDamping": "gamma",
    "noise.CnotBias": "epsilon",
    "noise.Depolarizing": "p n_qubits",
    "noise.DeviceNoise": "name t1 t2 readout gates rep_delay max_circuits max_shots max_executions dt",
    "noise.Entangler": "epsilon hops",
    "noise.GateNoise": "table",
    "noise.GlobalDepolarizing": "p",
    "noise.KrausChannel": "operators",
    "noise.OnQubits": "noise qubits",
    "noise.OverRotation": "epsilon axes random_state",
    "noise.PhaseDamping": "gamma",
    "noise.PhaseFlip": "p",
    "noise.ReadoutError": "p01 p10",
    "noise.ThermalRelaxation": "t1 t2 time excited",
    "photonic.Compilation": "parameters cost history gates converged exact_cost leakage cutoff evaluations",
    "photonic.Gate": "name modes values matrix",
    "photonic.Risk": "bound simulated standard_error",
    "photonic.UnitaryCost": "value leakage cutoff",
    "primitives.Estimator": f"backend default_precision seed random_state {_SEED_COUNTERS}",
    "primitives.Sampler": f"backend _default_shots seed random_state {_SEED_COUNTERS}",
    "reservoirs.Adjustment": "knees frequencies coef",
    "reservoirs.Capacity": (
        "rank threshold time_invariant time_variant by_delay variant_by_delay terms n_terms complete"
    ),
    "reservoirs.CircuitReservoir": "step initial observables backend noise protocol",
    "reservoirs.DelayLine": "length",
    "reservoirs.EchoState": "holds steps distances",
    "reservoirs.EchoStateNetwork": "n_nodes spectral_radius input_scale leak bias random_state",
    "reservoirs.FeedbackReservoir": "reservoir gains backend",
    "reservoirs.FeedbackState": "inner features",
    "reservoirs.GuardedReadout": "coef intercept limits",
    "reservoirs.HamiltonianReservoir": (
        "h0 drives jumps time n_virtual_nodes initial observables noise backend protocol trotter_steps"
    ),
    "reservoirs.IntervalScale": "surprises levels powers widening",
    "reservoirs.IsingReservoir": (
        "n_qubits time n_virtual_nodes field couplings observables noise backend random_state protocol"
    ),
    "reservoirs.NoiseInducedReservoir": "n_qubits scale noise offset observables backend protocol",
    "reservoirs.Panel": "ids forecasters",
    "reservoirs.ReservoirClassifier": (
        "reservoir train_on washout alpha scale_inputs backend random_state alpha_ classes_ coef_ intercept_ plan_ "
        "reservoir_ train_on_ validation_score_ simulation_error_?"
    ),
    "reservoirs.ReservoirEnsemble": "members backend",
    "reservoirs.ReservoirForecaster": (
        "reservoir horizon season difference washout alpha backend random_state cycles adjust adjustment_ "
        "difference_ drift_ errors_ horizon_ is_loop_ is_nonnegative_ known_ plan_ readout_ reservoir_ scale_ "
        "series_ smoothing_ validation_error_ washout_ simulation_error_? reading_? spacing_? coverage_? "
        "first_time_?"
    ),
    "reservoirs.ReservoirRegressor": (
        "reservoir washout alpha scale_inputs backend random_state alpha_ plan_ readout_ reservoir_ simulation_error_?"
    ),
    "reservoirs.ScaledReservoir": "reservoir slope shift mean",
    "reservoirs.Smoothing": "trend season slope parameters",
    "reservoirs.Term": "label capacity degree delay inputs states",
    "reservoirs.WeakMeasurement": "strength",
    "variational.Adam": "learning_rate shots betas sampling",
    "variational.Diagnosis": (
        "plateau plateau_when_larger explanation n_qubits algebra_dim algebra_complete predicted_variance "
        "predicted_gradient_variance sampled_variance sampled_gradient_variances middle_weight"
    ),
    "variational.EarlyStopping": "patience tol validation_fraction",
    "variational.EnergyResult": "energy weights circuit n_iterations shots stopped_by history cost simulation_error",
    "variational.Epoch": "number loss validation_loss shots weights",
    "variational.GCANS": "learning_rate lipschitz min_shots decay bias sampling averaging",
    "variational.ICANS": "learning_rate lipschitz min_shots decay bias sampling",
    "variational.KernelAligner": (
        "kernel loss C n_steps batch_size learning_rate verbose backend random_state basis_ history_ kernel_ "
        "simulation_error_?"
    ),
    "variational.LayeredAnsatz": "layers reupload n_qubits entangle",
    "variational.Lessons": "relative_entropy loss accuracy teacher_maps student_maps teacher_weights student_weights",
    "variational.NaturalGradient": "learning_rate regularization",
    "variational.QNNClassifier": (
        "ansatz optimizer observables loss initial_weights warm_start alpha batch_size max_epochs max_shots "
        "early_stopping standardize verbose backend random_state classes_ coefficients_ history_ intercept_ model_ "
        "n_iter_ offsets_ plan_ scaler_ shots_ stopped_by_ weights_ simulation_error_?"
    ),
    "variational.QNNRegressor": (
        "ansatz optimizer observables loss initial_weights warm_start alpha batch_size max_epochs max_shots "
        "early_stopping standardize verbose backend random_state coefficients_ history_ intercept_ model_ n_iter_ "
        "plan_ scaler_ shots_ stopped_by_ weights_ simulation_error_?"
    ),
    "variational.QuantumModel": "circuit inputs weights observables backend",
    "variational.SGDDS": "learning_rate shots growth sampling",
    "variational.SPSA": "learning_rate perturbation",
    "variational.ScipyOptimizer": "method options",
}


class SchemaError(ValueError):
    """An object's fields differ from the schema of its class."""


class ClassSchema(NamedTuple):
    """The field names of one class, by the condition under which they are stored."""

    required: frozenset[str]
    fitted: frozenset[str]
    optional: frozenset[str]


@cache
def get_class_schema(class_name: str) -> ClassSchema:
    """Return the fields of `class_name`, which is a key of `CLASS_FIELDS`, in the current format version."""
    names = CLASS_FIELDS[class_name].split() + list_added_fields(class_name)
    optional = _COMMON_OPTIONAL_FIELDS | {name.removesuffix("?") for name in names if name.endswith("?")}
    mandatory = frozenset(name.removesuffix("?") for name in names) - optional
    fitted = frozenset(name for name in mandatory if name.endswith("_"))
    return ClassSchema(mandatory - fitted, fitted, optional)


def check_fields(class_name: str, field_names: Iterable[str], allow_unknown: bool = False) -> None:
    """Raise SchemaError if `field_names` lacks a field of `class_name` or, unless `allow_unknown`, has an extra one."""
    schema = get_class_schema(class_name)
    present = set(field_names)
    expected = schema.required if present.isdisjoint(schema.fitted) else schema.required | schema.fitted
    problems = []
    unknown = present - expected - schema.optional
    if unknown and not allow_unknown:
        problems.append(f"has the unknown fields {sorted(unknown)}")
    if missing := expected - present:
        problems.append(f"lacks the fields {sorted(missing)}")
    if problems:
        raise SchemaError(f"ketlearn.{class_name} {' and '.join(problems)}")
