"""Trainability analysis: dynamical Lie algebras, barren plateaus and the effective dimension."""
