"""Measurement circuits: composed for a request, laid out on a chip, transpiled, and packed into jobs."""
