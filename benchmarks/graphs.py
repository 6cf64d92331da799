"""Evolution features compared with Qulacs, QuTiP and SciPy, and accuracy compared with GraKeL."""

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import expm_multiply

import ketlearn
from benchmarks._peer_process import grakel, qulacs
from benchmarks.harness import get_data_directory, time_best_run, time_single_run
from benchmarks.peer_environment.ising_tables import build_ising_tables
from ketlearn.datasets.io.tu import read_tu
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.graphs import EvolutionKernel
from ketlearn.graphs.packing import GraphSet
from ketlearn.studies.graphs import kernels
from ketlearn.studies.graphs.baselines import BASELINES, GraphTask, KernelBaseline, make_trivial_baseline
from ketlearn.studies.graphs.study import compare_predictions, cross_predict_baselines, make_quantum_model, predict_fold
from ketlearn.studies.verdict import METRICS, QUANTUM, make_split

PULSES, TIMES = (np.pi / 4, 0.3, -0.5, 0.8, 0.4), (1.0, 0.6, 1.3, 0.9)
DATASETS = ("MUTAG", "PTC_FM", "PROTEINS", "IMDB-MULTI")
REPEATS = 2


def _load_dataset(name):
    data = read_tu(get_data_directory() / "graphs" / name)
    return data.graphs, data.labels, np.flatnonzero([len(graph) <= 16 for graph in data.graphs])


def _load_filtered_ptc():
    graphs, _, small_graph_indices = _load_dataset("PTC_FM")
    return [nx.convert_node_labels_to_integers(graphs[row]) for row in small_graph_indices]


def _apply_pulse(state, n, angle):
    """Rotate all `n` qubits of `state` by `angle`, with one matrix product for every four qubits."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]], complex)
    for start in range(0, n, 4):
        block = rotation
        for _ in range(min(4, n - start) - 1):
            block = np.kron(block, rotation)
        state = (block @ state.reshape(-1, len(block)).T).ravel()
    return state


def _compute_ising_with_numpy(graph):
    energy, field = build_ising_tables(graph)
    total, state = (energy + field).astype(np.intp), np.eye(1, len(energy), dtype=complex)[0]
    for time, angle in zip((0, *TIMES), PULSES, strict=True):
        state = _apply_pulse(state * np.exp(-1j * time * np.arange(total.max() + 1))[total], len(graph), angle)
    return np.bincount(energy, state.real**2 + state.imag**2)


def _compute_ising_with_qutip(graph):
    import qutip

    n, (energy, field) = len(graph), build_ising_tables(graph)
    state = qutip.basis([2] * n, [0] * n)
    for time, angle in zip((0, *TIMES), PULSES, strict=True):
        if time:
            state = qutip.qdiags(np.exp(-1j * time * (energy + field)), 0, dims=[[2] * n] * 2) @ state
        rotation = (-1j * angle * qutip.sigmay()).expm()
        for v in graph:
            state = qutip.expand_operator(rotation, [2] * n, v, dtype="csr") @ state
    return np.bincount(energy, np.abs(state.full()[:, 0]) ** 2)


def _compute_xy_with_scipy(graph):
    energy, field = build_ising_tables(graph)
    basis = np.arange(len(energy))
    rows = [basis[(basis >> u ^ basis >> v) & 1 == 1] for u, v in graph.edges]
    columns = [row ^ (1 << u | 1 << v) for row, (u, v) in zip(rows, graph.edges, strict=True)]
    values = np.concatenate([field, np.ones(sum(map(len, rows)))])
    generator = sparse.csr_array((-1j * values, (np.concatenate([basis, *rows]), np.concatenate([basis, *columns]))))
    state = _apply_pulse(np.eye(1, len(basis), dtype=complex)[0], len(graph), PULSES[0])
    for time, angle in zip(TIMES, PULSES[1:], strict=True):
        state = _apply_pulse(expm_multiply(time * generator, state), len(graph), angle)
    return np.bincount(energy, np.abs(state) ** 2)


def _prepare_loop(compute_histogram, graphs):
    """Warm `compute_histogram` up, and return a function that calls it on each of `graphs`."""
    compute_histogram(graphs[0])
    return lambda: [compute_histogram(graph) for graph in graphs]


def _compare_histograms(kernel, graphs, name, run_peer, timer=time_best_run):
    timing, peer_timing = time_best_run(lambda: kernel.histograms(graphs).values), timer(run_peer)
    difference = max(
        np.abs(row[: len(other)] - other).max() for row, other in zip(timing.result, peer_timing.result, strict=True)
    )
    assert difference < 1e-9, difference
    speed = {
        "ketlearn s": timing.seconds,
        "peer s": peer_timing.seconds,
        "times faster": peer_timing.seconds / timing.seconds,
    }
    return {"peer": name, "graphs": len(graphs), **speed, "largest difference": difference}


def bench_ising():
    """Time filtered PTC_FM at depth 4, from NetworkX graphs to energy histograms, with node labels as fields."""
    graphs, kernel = _load_filtered_ptc(), EvolutionKernel("ising", PULSES, TIMES)
    node_link_graphs = [nx.node_link_data(graph) for graph in graphs]
    for name, is_tabulated in ("Qulacs, gates", False), ("Qulacs, tabulated phases", True):
        run_peer = qulacs.prepare_energy_histograms(node_link_graphs, PULSES, TIMES, is_tabulated)
        yield _compare_histograms(kernel, graphs, name, run_peer)
    yield _compare_histograms(
        kernel, graphs, "NumPy, tabulated phases", _prepare_loop(_compute_ising_with_numpy, graphs)
    )
    yield _compare_histograms(
        kernel,
        graphs[::4],
        "QuTiP, every fourth graph",
        _prepare_loop(_compute_ising_with_qutip, graphs[::4]),
        time_single_run,
    )


def bench_xy():
    graphs = _load_filtered_ptc()
    for graph in graphs:  # The published model has no fields.
        nx.set_node_attributes(graph, 0, "label")
    yield _compare_histograms(
        EvolutionKernel("xy", PULSES, TIMES),
        graphs,
        "SciPy expm_multiply",
        _prepare_loop(_compute_xy_with_scipy, graphs),
        time_single_run,
    )


def bench_whole_sets():
    """Time a Gram matrix, and a fit with its search, on every graph of each data set."""
    for name in DATASETS:
        graphs, y, _ = _load_dataset(name)
        model = make_quantum_model(GraphTask(graphs, y, METRICS["accuracy"]))
        kernel = EvolutionKernel("ising", PULSES[: model.depth + 1], TIMES[: model.depth], feature=model.feature)
        seconds = time_best_run(lambda: kernel(graphs), 0.3).seconds
        description = {"set": name, "graphs": len(graphs), "feature": model.feature, "depth": model.depth}
        yield description | {"Gram s": seconds, "fit s": time_best_run(lambda: model.fit(graphs, y), 0).seconds}


def _to_grakel_graphs(graphs):
    return [[nx.to_numpy_array(g), {i: g.nodes[v].get("label", 0) for i, v in enumerate(g)}] for g in graphs]


def bench_baselines_agree():
    """Check that the reports' classical kernels equal GraKeL's."""
    for name in DATASETS:
        graphs = _load_dataset(name)[0][::25]
        packed, decay = GraphSet.pack(graphs), 0.5 / max(degree for g in graphs for _, degree in g.degree) ** 2
        walks = "RandomWalk", {"lamda": decay}, lambda: kernels.compute_walk_gram(packed, decay)
        subtrees = "WeisfeilerLehman", {"n_iter": 3}, lambda: kernels.compute_subtree_gram(packed, 3)
        row = {"set": name, "graphs": len(graphs)}
        for peer, parameters, compute_gram in walks, subtrees:
            peer_gram = grakel.compute_gram(peer, parameters, _to_grakel_graphs(graphs))
            row[f"{peer}, relative difference"] = (np.abs(compute_gram() - peer_gram) / peer_gram.clip(1)).max()
        yield row


def _run_nested_cross_validation(graphs, y, models, graphlets):
    """Return the accuracies in percent, and the 95% margin, over REPEATS different five-fold splits."""
    sampled = KernelBaseline("graphlets", lambda _, n: lambda _: kernels.normalize_gram(graphlets, n), (0,), range(1))
    comparisons = []
    for seed in range(REPEATS):
        task, split = GraphTask(graphs, y, METRICS["accuracy"], seed), make_split(y, CLASSIFICATION, seed)
        predictions = {
            name: [predict_fold(make_quantum_model(task, **params), task, fold) for fold in split.folds]
            for name, params in models.items()
        }
        predictions |= cross_predict_baselines(
            {"graphlets": sampled} | make_trivial_baseline(task) | BASELINES, task, split
        )
        comparisons.append(compare_predictions(task, split, predictions))
    scores = {name: 100 * np.mean([c.estimate_score(name) for c in comparisons], axis=0) for name in predictions}
    return {name: score for name, (score, _) in scores.items()} | {"margin": scores[QUANTUM][1]}


def bench_accuracy():
    """Run nested cross-validation, which takes several minutes. The first model is the default GraphClassifier."""
    for name in DATASETS:
        graphs, y, small_graph_indices = _load_dataset(name)
        parameters = {"k": 5, "sampling": {"n_samples": 1000}, "random_state": 0}
        graphlets = grakel.compute_gram("GraphletSampling", parameters, _to_grakel_graphs(graphs))
        deeper = {
            "energy, depth 4": {"depth": 4},
            "local, depth 2": {"depth": 2, "feature": "local"},
        }
        for part, rows, extra_models in ("filtered", small_graph_indices, deeper), ("whole", np.arange(len(y)), {}):
            selected_graphs = [graphs[row] for row in rows]
            default = make_quantum_model(GraphTask(selected_graphs, y[rows], METRICS["accuracy"]))
            models = {QUANTUM: {}, **extra_models, "closed form": {"feature": "closed_form"}}
            description = {
                "set": f"{name}, {part}",
                "graphs": len(rows),
                "default": f"{default.feature}, depth {default.depth}",
            }
            yield description | _run_nested_cross_validation(
                selected_graphs, y[rows], models, graphlets[np.ix_(rows, rows)]
            )


def bench_molecules():
    """Run `ketlearn.compare` on Delaney's solubilities, with its defaults."""
    path, target = get_data_directory() / "molecules/delaney.csv", "measured log(solubility:mol/L)"
    run = time_single_run(lambda: ketlearn.compare(path, target, smiles="SMILES").summary)
    for name, scores in run.result["scores"].items():
        yield {"model": name, **scores, "outcome": run.result["outcome"], "whole study s": run.seconds}
