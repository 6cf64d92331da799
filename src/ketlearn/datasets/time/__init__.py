"""Parsing of dates, detection of time columns, and inference of their frequency."""
