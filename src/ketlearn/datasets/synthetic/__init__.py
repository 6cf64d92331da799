"""Data generated from equations."""
