"""Hamiltonian, Ising and Lindblad reservoirs compared with BLAS and QuTiP, and wide evolutions compared with SciPy."""

import itertools
from functools import partial

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import SparsePauliOp
from scipy.sparse.linalg import expm_multiply

from benchmarks.harness import time_best_run, time_single_run
from ketlearn.kernels import FidelityKernel
from ketlearn.noise import AmplitudeDamping
from ketlearn.reservoirs import CircuitReservoir, FeedbackReservoir, HamiltonianReservoir, IsingReservoir

# Step counts for ketlearn, BLAS and QuTiP, by qubit count. Reported times are per step, without preparation.
STEPS = {6: (400, 40, 4), 7: (100, 20, 2), 8: (40, 6, 1), 9: (16, 3, 1), 10: (8, 2, 1), 11: (4, 1, 1)}
DAMPING = 0.1
N_NODES = 10
SMALL_STEPS = (2000, 200, 20)


def make_inputs(n_steps):
    return np.random.default_rng(0).uniform(size=n_steps)


def build_field_operator(axis, strengths):
    return SparsePauliOp.from_sparse_list([(axis, [q], s) for q, s in enumerate(strengths)], len(strengths))


def make_couplings(n_qubits):
    return np.random.default_rng(1).uniform(-0.5, 0.5, (n_qubits, n_qubits))


def build_ising_hamiltonian(n_qubits, axes="XXZ"):
    pairs = [(axes[:2], pair, make_couplings(n_qubits)[pair]) for pair in itertools.combinations(range(n_qubits), 2)]
    return SparsePauliOp.from_sparse_list(pairs, n_qubits) + build_field_operator(axes[2], [0.5] * n_qubits)


def build_drive_operator(n_qubits):
    return build_field_operator("X", np.random.default_rng(2).uniform(0.2, 1, n_qubits))


def make_zero_state(n_qubits):
    return np.diag(np.eye(1, 2**n_qubits, dtype=complex)[0])


def compute_z_expectations(rho):
    n_qubits = len(rho).bit_length() - 1
    return rho.diagonal().real @ (1 - 2 * (np.arange(len(rho))[:, None] >> np.arange(n_qubits) & 1))


def apply_damping(rho):
    rho = np.ascontiguousarray(rho)
    for qubit in range(len(rho).bit_length() - 1):
        blocks = rho.reshape(-1, 2, 1 << qubit, len(rho) >> qubit + 1, 2, 1 << qubit)
        blocks[:, 0, :, :, 0] += DAMPING * blocks[:, 1, :, :, 1]
        blocks[:, 1] *= (1 - DAMPING) ** 0.5
        blocks[:, :, :, :, 1] *= (1 - DAMPING) ** 0.5
    return rho


def inject_input(rho, u):
    state = np.sqrt([u, 1 - u])
    return np.kron(rho[::2, ::2] + rho[1::2, 1::2], np.outer(state, state))


def compute_propagator(spectrum, time):
    energies, basis = spectrum
    return basis * np.exp(-1j * time * energies) @ basis.T


def apply_unitary(unitary, rho):
    return unitary @ rho @ unitary.conj().T


def as_qobj(operator):
    import qutip

    return qutip.Qobj(operator.to_matrix(sparse=True))


def evolve_with_qutip(hamiltonian, rho, times, jumps=()):
    """Return `rho` at `times[1:]`, at QuTiP's default tolerances. Without `jumps`, evolving the propagator
    is faster.
    """
    import qutip

    if jumps:
        return [state.full() for state in qutip.mesolve(hamiltonian, qutip.Qobj(rho), times, jumps).states[1:]]
    unitary = qutip.sesolve(hamiltonian, qutip.qeye(len(rho), dtype="dense"), times[:2]).states[1].full()
    return list(itertools.accumulate(times[1:], lambda state, _: apply_unitary(unitary, state), initial=rho))[1:]


def run_steps(step, n_qubits, u, feedback=None):
    rho, rows = make_zero_state(n_qubits), []
    for value in u:
        if feedback and rows:
            value = np.clip(value + feedback.gains[0] @ rows[-1], *feedback.bounds())
        states = step(rho, value)
        rows.append(np.concatenate([compute_z_expectations(rho := state) for state in states]))
    return np.array(rows)


def compare_reservoir(reservoir, n_qubits, step_with_blas, step_with_qutip, has_feedback=False):
    if has_feedback:
        reservoir = FeedbackReservoir(reservoir, [np.linspace(-0.05, 0.05, n_qubits * reservoir.n_virtual_nodes)])
    ketlearn_step_count, *n_steps = STEPS.get(n_qubits, SMALL_STEPS)
    cold_seconds = time_single_run(partial(reservoir.fit_transform, make_inputs(2))).seconds
    seconds, outputs = time_best_run(partial(reservoir.fit_transform, make_inputs(ketlearn_step_count)), 0.3)
    row = {"qubits": n_qubits, "first two steps s": cold_seconds, "ketlearn ms": 1e3 * seconds / ketlearn_step_count}
    for name, step, count in zip(("BLAS", "QuTiP"), (step_with_blas, step_with_qutip), n_steps, strict=True):
        if step:
            run_peer = partial(run_steps, step, n_qubits, make_inputs(count), reservoir if has_feedback else None)
            timing = time_best_run(run_peer, 0.3) if n_qubits < 9 else time_single_run(run_peer)
            np.testing.assert_allclose(timing.result, outputs[:count], atol=1e-10 if name == "BLAS" else 1e-3)
            row[f"{name} ms"] = 1e3 * timing.seconds / count
            row[f"over {name}"] = row[f"{name} ms"] / row["ketlearn ms"]
    return row


def compare_ising(n_qubits, has_feedback=False):
    unitary, hamiltonian = (
        compute_propagator(np.linalg.eigh(build_ising_hamiltonian(n_qubits).to_matrix().real), 4 / N_NODES),
        as_qobj(build_ising_hamiltonian(n_qubits)),
    )

    def step_with_blas(rho, u):
        rho = inject_input(rho, u)
        return (rho := apply_unitary(unitary, rho) for _ in range(N_NODES))

    def step_with_qutip(rho, u):
        return evolve_with_qutip(hamiltonian, inject_input(rho, u), np.linspace(0, 4, N_NODES + 1))

    return compare_reservoir(
        IsingReservoir(n_qubits, couplings=make_couplings(n_qubits)),
        n_qubits,
        step_with_blas,
        step_with_qutip,
        has_feedback,
    )


def compare_evolution_gate(n_qubits):
    step, spectrum, hamiltonian = (
        QuantumCircuit(n_qubits),
        np.linalg.eigh(build_ising_hamiltonian(n_qubits).to_matrix().real),
        as_qobj(build_ising_hamiltonian(n_qubits)),
    )
    step.append(PauliEvolutionGate(build_ising_hamiltonian(n_qubits), Parameter("u")), range(n_qubits))
    return compare_reservoir(
        CircuitReservoir(step, noise=AmplitudeDamping(DAMPING)),
        n_qubits,
        lambda rho, u: [apply_damping(apply_unitary(compute_propagator(spectrum, u), rho))],
        lambda rho, u: [apply_damping(*evolve_with_qutip(hamiltonian, rho, [0, u]))],
    )


def compare_driven(n_qubits):
    operators = build_ising_hamiltonian(n_qubits, "ZZX"), build_drive_operator(n_qubits)
    (h0, h1), (q0, q1) = [operator.to_matrix().real for operator in operators], map(as_qobj, operators)
    return compare_reservoir(
        HamiltonianReservoir(*operators, noise=AmplitudeDamping(DAMPING)),
        n_qubits,
        lambda rho, u: [apply_damping(apply_unitary(compute_propagator(np.linalg.eigh(h0 + u * h1), 1), rho))],
        lambda rho, u: [apply_damping(*evolve_with_qutip(q0 + u * q1, rho, [0, 1]))],
    )


def compare_lindblad(n_qubits, has_feedback=False):
    decay = [
        SparsePauliOp.from_sparse_list([("X", [q], 0.5), ("Y", [q], 0.5j)], n_qubits) * DAMPING**0.5
        for q in range(n_qubits)
    ]
    q0, q1, *jumps = map(as_qobj, [build_ising_hamiltonian(n_qubits), build_drive_operator(n_qubits), *decay])
    reservoir = HamiltonianReservoir(build_ising_hamiltonian(n_qubits), build_drive_operator(n_qubits), decay)
    return compare_reservoir(
        reservoir, n_qubits, None, lambda rho, u: evolve_with_qutip(q0 + u * q1, rho, [0, 1], jumps), has_feedback
    )


def bench_ising():
    yield from map(compare_ising, STEPS)


def bench_evolution_gate():
    yield from map(compare_evolution_gate, STEPS)


def bench_driven():
    yield from map(compare_driven, STEPS)


def bench_lindblad():
    yield from map(compare_lindblad, (6, 7, 8))


def bench_feedback():
    for name, case in (("Ising", compare_ising), ("Lindblad", compare_lindblad)):
        yield from ({"reservoir": name, **case(n_qubits, has_feedback=True)} for n_qubits in (2, 4, 5, 6))


def bench_kernel():
    for n_qubits, n_rows in ((12, 50), (16, 8)):
        circuit, times = QuantumCircuit(n_qubits), make_inputs(n_rows)
        circuit.append(PauliEvolutionGate(build_ising_hamiltonian(n_qubits), Parameter("x")), range(n_qubits))
        matrix, start = build_ising_hamiltonian(n_qubits).to_matrix(sparse=True), np.eye(1, 2**n_qubits)[0]
        timing = time_best_run(partial(FidelityKernel(circuit), times[:, None]), 0.3)
        seconds, states = time_single_run(lambda: np.array([expm_multiply(-1j * t * matrix, start) for t in times]))
        np.testing.assert_allclose(timing.result, np.abs(states.conj() @ states.T) ** 2, atol=1e-10)
        yield {"qubits": n_qubits, "rows": n_rows, "ketlearn s": timing.seconds, "SciPy s": seconds}
