import networkx as nx
import pandas as pd
import pytest

from ketlearn import extras
from ketlearn.datasets import MoleculeGraphs, UnseenCategoryWarning, read_table
from ketlearn.datasets.molecules import find_first_occurrences


def test_atoms_are_nodes_and_bond_orders_are_weights():
    nitrile, salt = MoleculeGraphs().fit_transform(pd.DataFrame({"id": 0, "SMILES": ["[H]c1ccccc1C#N", "[Na+].[Cl-]"]}))
    assert sorted(nx.get_node_attributes(nitrile, "label").values()) == [*"CCCCCCCN"]
    assert sorted(nx.get_edge_attributes(nitrile, "weight").values()) == [1, *[1.5] * 6, 3]
    assert (len(salt), salt.size()) == (2, 0)


def test_equivalent_smiles_are_detected_as_duplicates():
    smiles = ["OCC", "C1=CC=CC=C1", " [H]O[CH2:1]C", "c1ccccc1", "C/C=C/C", "C/C=C\\C", "C\\C=C\\C", "COC"]
    assert find_first_occurrences(pd.Series(smiles)).tolist() == [0, 1, 0, 1, 4, 5, 4, 7]


def test_invalid_smiles_error_lists_line_numbers(tmp_path, capfd):
    cells = ["CCO", "c1cccc1", "CC O", "", "\u00e9CC", "C" * 1001, "N"]
    (tmp_path / "drugs.csv").write_text("smiles,y\n" + "".join(f"{cell},1\n" for cell in cells), encoding="utf-8")
    lines = "Line 3: .*kekulize.*\nLine 4: 'CC O'.*\nLine 5: .*empty.*\nLine 6: .*\nLine 7: .*1,001 atoms"
    with pytest.raises(ValueError, match=f"5 of 7 molecules .*\n{lines}"):
        MoleculeGraphs().fit(read_table(tmp_path / "drugs.csv", ["y"], text=["smiles"]))
    assert not capfd.readouterr().err


def test_unseen_element_warning_names_the_element():
    with pytest.warns(UnseenCategoryWarning, match="elements 'Br', which"):
        MoleculeGraphs().fit(["CCO"]).transform(["OCBr"])


def test_without_rdkit_the_message_names_the_extra(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"\[molecules\]"):
        MoleculeGraphs().fit(["C"])
