"""Generated input files for the readers and commands. Each function writes into the working directory and returns the
path.
"""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd


def write_table(count):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(count, 9)).round(5)
    frame = pd.DataFrame(X).add_prefix("x").assign(site=rng.choice(["north", "south", "east"], count))
    frame.loc[::50, "x3"] = np.nan
    frame["label"] = np.where(X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(0, 0.3, count) > 0, "yes", "no")
    frame.to_csv(path := f"table{count}.csv", index=False)
    return path


def write_visits(count):
    frame = pd.read_csv(write_table(count))
    days = pd.Timestamp("2015-01-01") + pd.to_timedelta(np.arange(count), "D")
    frame.assign(patient=[f"p{k // 5}" for k in range(count)], day=days).to_csv(
        path := f"visits{count}.csv", index=False
    )
    return path


def write_molecules(count):
    rng = np.random.default_rng(5)
    chains = ["".join(rng.choice(["C", "C", "N", "C(O)", "C(C)"], rng.integers(3, 9))) for _ in range(count)]
    values = [chain.count("O") - len(chain) / 5 + rng.normal(0, 0.2) for chain in chains]
    pd.DataFrame({"smiles": chains, "solubility": values}).to_csv(path := f"molecules{count}.csv", index=False)
    return path


def write_store_sales(count):
    rng, days = np.random.default_rng(5), np.arange(count + 7)
    prices = rng.uniform(1, 2, (3, len(days)))
    sales = 50 + 9 * np.sin(days * 2 * np.pi / 7) - 12 * prices + rng.normal(0, 2, prices.shape)
    sales[:, count:] = np.nan
    index = pd.MultiIndex.from_product(
        [list("abc"), pd.date_range("2001-01-01", periods=len(days))], names=["store", "day"]
    )
    pd.DataFrame({"price": prices.ravel(), "sales": sales.ravel()}, index).to_csv(path := f"stores{count}.csv")
    return path


def write_numeric_table(count, column_count):
    frame = pd.DataFrame(np.random.default_rng(5).lognormal(size=(count, column_count)).round(6))
    frame.add_prefix("x").to_csv(path := f"numbers{count}x{column_count}.csv", index=False)
    return path


def write_text_table(count):
    rng, words = np.random.default_rng(5), ["late,", "parcel", "caf\u00e9", '"fine"', "returned", "twice", "ok"]
    text = {name: list(map(" ".join, rng.choice(words, (count, n)))) for name, n in (("title", 2), ("body", 10))}
    pd.DataFrame({**text, "stars": rng.integers(1, 6, count)}).to_csv(path := f"notes{count}.csv", index=False)
    return path


def write_series(count):
    hours = np.arange(count)
    load = np.sin(hours * np.pi / 12) ** 3 + np.sin(hours / 53) + np.random.default_rng(5).normal(0, 0.1, count)
    dates = pd.date_range("2001-01-01", periods=count, freq="h").strftime("%d.%m.%Y %H:%M")
    pd.DataFrame({"time": dates, "load": load}).to_csv(path := f"series{count}.csv", index=False)
    return path


def write_sequences(count):
    rng = np.random.default_rng(5)
    waves = (np.sin((0.3 + k % 2 / 20) * np.arange(60) + k) + rng.normal(0, 0.5, 60) for k in range(count))
    lines = [",".join(f"{value:.4f}" for value in wave) + f":{'ab'[k % 2]}" for k, wave in enumerate(waves)]
    Path(path := f"waves{count}.ts").write_text("\n".join(["@classLabel true a b", "@data", *lines]))
    return path


def write_graphs(count):
    directory = Path(f"graphs{count}")
    directory.mkdir(exist_ok=True)
    graph_list = [nx.connected_watts_strogatz_graph(10, 4, 0.1 + k % 2 / 2, seed=k) for k in range(count)]
    edges = np.vstack([np.array(graph.to_directed().edges) + 10 * k + 1 for k, graph in enumerate(graph_list)])
    parts = {"A": edges, "graph_indicator": np.arange(10 * count) // 10 + 1, "graph_labels": np.arange(count) % 2}
    for name, values in parts.items():
        np.savetxt(directory / f"G_{name}.txt", values, "%d", ", ")
    return str(directory)


def write_prices(count):
    rng = np.random.default_rng(5)
    returns = rng.normal(0.001, 0.01, (count, 40)) + rng.normal(0, 0.01, (count, 1))
    frame = pd.DataFrame(100 * np.exp(returns.cumsum(axis=0)), pd.bdate_range("2000-01-03", periods=count))
    frame.add_prefix("asset").to_csv(path := f"prices{count}.csv", index_label="date")
    return path
