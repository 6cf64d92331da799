"""The declared schema matches the classes, and archives that do not match it are rejected."""

import dataclasses
import inspect
import json
import zipfile
from importlib import import_module

import pytest
from sklearn.base import BaseEstimator

import ketlearn
from ketlearn.backends import DryRun
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import BoundedScaler
from ketlearn.noise import Depolarizing
from ketlearn.persistence import migrations, schema
from ketlearn.persistence.class_registry import get_type_name, import_class
from ketlearn.persistence.schema import CLASS_FIELDS, get_class_schema

PACKAGES = sorted({class_name.partition(".")[0] for class_name in CLASS_FIELDS})


def is_storable(export):
    if not inspect.isclass(export) or inspect.isabstract(export) or export is DryRun:
        return False
    return issubclass(export, BaseEstimator) or dataclasses.is_dataclass(export) or hasattr(export, "_fields")


def save_edited(model, path, edit_manifest):
    """Save `model`, then apply `edit_manifest` to the manifest in the file."""
    ketlearn.save(model, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    edit_manifest(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("package", PACKAGES)
def test_every_exported_estimator_and_record_has_a_schema(package):
    module = import_module(f"ketlearn.{package}")
    storable = {f"{package}.{name}" for name in module.__all__ if is_storable(getattr(module, name))}
    assert storable == {name for name in CLASS_FIELDS if name.startswith(f"{package}.")}, "Edit schema.CLASS_FIELDS."


@pytest.mark.parametrize("class_name", CLASS_FIELDS)
def test_required_fields_are_the_constructor_parameters(class_name):
    cls = import_class(f"ketlearn.{class_name}")
    assert get_type_name(cls) == f"ketlearn.{class_name}"
    # A parameter that is exposed as a property is stored with a leading underscore.
    required = {name.removeprefix("_") for name in get_class_schema(class_name).required}
    parameters = set(inspect.signature(cls).parameters)
    if not issubclass(cls, BaseEstimator):
        # A record is loaded through its constructor, which supplies the default of an optional field.
        parameters -= get_class_schema(class_name).optional
    assert required == parameters, "Add a row to a table in migrations.py."


def test_migration_rows_name_declared_classes_and_versions():
    tables = migrations.RENAMED_FIELDS, migrations.REMOVED_FIELDS, migrations.ADDED_FIELDS, migrations.CONVERSIONS
    for row in (row for table in tables for row in table):
        assert set(row.class_names.split()) <= CLASS_FIELDS.keys(), row
        assert 2 <= row.version <= migrations.FORMAT_VERSION, row


@pytest.mark.parametrize(
    ("model", "field"),
    [(ZZMap(reps=3), "reps"), (Depolarizing(0.1, 2), "n_qubits"), (BoundedScaler().fit([[0.0], [1.0]]), "mean_")],
)
def test_load_rejects_a_renamed_field(model, field, tmp_path):
    def rename_field(manifest):
        fields = manifest["model"]["value"]
        fields["renamed"] = fields.pop(field)

    message = rf"Cannot load .*{type(model).__name__} has the unknown fields \['renamed'\] and lacks .*\['{field}'\]"
    with pytest.raises(ValueError, match=message):
        ketlearn.load(save_edited(model, tmp_path / "model", rename_field))


def test_load_keeps_a_user_attribute_of_a_version_2_archive(tmp_path):
    def add_note(manifest):
        manifest["version"] = 2
        manifest["model"]["value"]["note"] = "text"

    assert ketlearn.load(save_edited(ZZMap(reps=3), tmp_path / "model", add_note)).note == "text"


def test_save_rejects_unknown_and_missing_fields_without_writing(tmp_path):
    annotated, incomplete = ZZMap(), BoundedScaler().fit([[0.0], [1.0]])
    annotated.note = "text"
    del incomplete.scale_
    with pytest.raises(ValueError, match=r"Cannot save .*ZZMap has the unknown fields \['note'\]"):
        ketlearn.save([annotated], tmp_path / "model")
    with pytest.raises(ValueError, match=r"Cannot save .*BoundedScaler lacks the fields \['scale_'\]"):
        ketlearn.save(incomplete, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def uncached_schema(monkeypatch):
    monkeypatch.setattr(schema, "get_class_schema", get_class_schema.__wrapped__)


@pytest.mark.usefixtures("uncached_schema")
def test_migration_tables_rename_remove_and_add_in_older_archives_only(tmp_path, monkeypatch):
    def rewrite_as_version_2(manifest):
        fields = {"layers": 3, "entanglement": "full", "scale": 1.0, "obsolete": 0}
        manifest.update(version=2, model={"type": "ketlearn.feature_maps.OldMap", "value": fields})

    old_path = save_edited(ZZMap(), tmp_path / "old", rewrite_as_version_2)
    ketlearn.save(ZZMap(), tmp_path / "current")
    name = "feature_maps.ZZMap"
    added = [migrations.AddedField(3, name, "depth", lambda state: 2 * state["reps"])]
    monkeypatch.setitem(migrations.RENAMED_CLASSES, "ketlearn.feature_maps.OldMap", f"ketlearn.{name}")
    monkeypatch.setattr(migrations, "RENAMED_FIELDS", [migrations.RenamedField(3, name, "layers", "reps")])
    monkeypatch.setattr(migrations, "REMOVED_FIELDS", [migrations.RemovedField(3, name, "obsolete")])
    monkeypatch.setattr(migrations, "ADDED_FIELDS", [*added, migrations.AddedField(3, name, "fitted_", None)])
    assert vars(ketlearn.load(old_path)) == {"reps": 3, "entanglement": "full", "scale": 1.0, "depth": 6}
    with pytest.raises(ValueError, match=r"lacks the fields \['depth'\]"):
        ketlearn.load(tmp_path / "current")
