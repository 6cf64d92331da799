"""Render a study's findings as HTML, JSON and CSV files."""
