"""Serve calls from a benchmark: read pickled requests on standard input, and write results on standard output."""

import os
import pickle
import sys
import time
import traceback
from importlib import import_module

from benchmarks.peer_environment.protocol import FunctionHandle


def serve_requests(requests, responses):
    """Answer each (target, arguments) with (result, seconds inside the call, traceback or None)."""
    functions = []

    def resolve_handle(value):
        return functions[value.index] if isinstance(value, FunctionHandle) else value

    while requests.peek(1):
        target, arguments = pickle.load(requests)
        try:
            if isinstance(target, FunctionHandle):
                function = resolve_handle(target)
            else:
                module_name, function_name = target
                function = getattr(import_module(f"{__package__}.{module_name}"), function_name)
            arguments = [resolve_handle(argument) for argument in arguments]
            start = time.perf_counter()
            result = function(*arguments)
            seconds = time.perf_counter() - start
            if callable(result):
                functions.append(result)
                result = FunctionHandle(len(functions) - 1)
            response = result, seconds, None
        except Exception:
            response = None, 0.0, traceback.format_exc()
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    with open(os.dup(sys.stdout.fileno()), "wb") as response_stream:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a peer prints must not corrupt the responses.
        serve_requests(sys.stdin.buffer, response_stream)
