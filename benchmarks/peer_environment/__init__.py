"""Code for the peers that have no build for ketlearn's Python.

It runs in the interpreter that `PEER_PYTHON` names, so it keeps to Python 3.11 and never imports ketlearn.
"""
