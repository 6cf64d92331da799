"""Circuits as PyTorch layers. This needs the `torch` extra."""

from ketlearn.extras import import_optional

import_optional("torch", "torch")

from ketlearn.torch.layer import QuantumLayer  # noqa: E402

__all__ = ["QuantumLayer"]
