"""Map the type names in an archive to classes and back. Only the classes that are listed can be loaded."""

from importlib import import_module

from ketlearn.persistence.schema import CLASS_FIELDS

SKLEARN_TYPE_NAMES = (
    "sklearn.pipeline.Pipeline",
    "sklearn.preprocessing.MinMaxScaler",
    "sklearn.preprocessing.StandardScaler",
)
TYPE_NAMES = (*(f"ketlearn.{class_name}" for class_name in CLASS_FIELDS), *SKLEARN_TYPE_NAMES)


def import_class(type_name: str) -> type:
    """Return the class that an archive calls `type_name`, such as "ketlearn.kernels.QSVC"."""
    if type_name not in TYPE_NAMES:
        raise ValueError(f"it names {type_name!r}, which is not a class that ketlearn loads")
    module_name, _, class_name = type_name.rpartition(".")
    return getattr(import_module(module_name), class_name)


def find_type_name(cls: type) -> str | None:
    """Return the name under which an archive stores `cls`, or None. The module that defines `cls` has no effect."""
    for type_name in TYPE_NAMES:
        # Comparing the names first avoids importing every package.
        if type_name.endswith(f".{cls.__name__}") and import_class(type_name) is cls:
            return type_name
    return None


def get_type_name(cls: type) -> str:
    """Return the name under which an archive stores `cls`. Raise ValueError if `cls` cannot be stored."""
    if type_name := find_type_name(cls):
        return type_name
    raise ValueError(
        f"Cannot save an object of type {cls.__module__}.{cls.__qualname__}. An archive holds ketlearn's own "
        "models, Qiskit circuits, arrays, and scikit-learn's Pipeline, StandardScaler and MinMaxScaler."
    )
