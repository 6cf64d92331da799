"""Sample bit strings from an exact network, by measuring each qubit conditioned on the earlier ones."""

import numpy as np

from ketlearn.arrays import Mask
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.methods.tensor_network.gates import apply_gates, build_angle_inputs, get_folded_gates
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import cache_network_plan
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.program import Program
from ketlearn.engine.network.contraction import RegionContraction
from ketlearn.engine.network.interpreter import NetworkTape, run_network_tape
from ketlearn.engine.network.recorder import TapeRecorder
from ketlearn.engine.network.state import Network
from ketlearn.runtime.simd import pad_to_lanes

SHOTS_PER_CHUNK = 1024


@cache_network_plan
def plan_samples(recorder: TapeRecorder, program: Program) -> tuple[NetworkTape, int]:
    """Record the tensor operations that sample one bit string from the exact tensor network of `program`.

    Return the operations as a `NetworkTape`, and the network's largest bond dimension. The tape's inputs are the gate
    angles, and then one uniform random number for each qubit.
    """
    network, qubits = Network(recorder), range(program.n_qubits)
    apply_gates(network, get_folded_gates(program, network.is_mixed))
    uniforms = {qubit: recorder.add_input(len(program.expressions) + qubit, 1, "uniform") for qubit in qubits}
    outcomes = RegionContraction(network, qubits, network.edges).measure_sites(uniforms)
    return recorder.build_tape([outcomes[qubit] for qubit in qubits]), network.max_bond_dimension


def sample_network_bits(tape: NetworkTape, batch: CircuitBatch, shots: int, context: SimulationContext) -> Mask:
    """Sample `shots` bit strings for each row of `batch`, and return them with shape (rows, shots, qubits).

    `tape` holds the tensor operations from `plan_samples`, and `context` supplies the seed and threads.
    """
    angles, random = build_angle_inputs(batch, tape.constants.dtype.kind == "f"), np.random.default_rng(context.seed)
    bits = np.empty((len(batch.rows) * shots, batch.n_qubits), bool)
    for start in range(0, len(bits), SHOTS_PER_CHUNK):
        chunk = bits[start : start + SHOTS_PER_CHUNK]
        rows = np.arange(start, start + pad_to_lanes(len(chunk))).clip(max=len(bits) - 1) // shots
        inputs = np.vstack([angles[:, rows], random.random((batch.n_qubits, len(rows)))])
        chunk[:] = run_network_tape(tape, inputs[None], context.workers)[0, : len(chunk), 3::4].real < 0
    return bits.reshape(len(batch.rows), shots, -1)
