"""Compiled time evolution of the spins on a graph."""
