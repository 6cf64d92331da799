"""Readers of tables, series, sequences, graphs, markets and Hamiltonians."""
