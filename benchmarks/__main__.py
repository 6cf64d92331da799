"""Run benchmarks and print a Markdown table for each.

Each module here, apart from the harness and those whose names start with an underscore, holds cases:
functions named bench_* that yield dicts, one for each row of the table.
"""

import argparse
import os
import pkgutil
from importlib import import_module
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="MODULE[.CASE]", help="by default, every case of every module")
    parser.add_argument("--threads", type=int, default=1, help="for ketlearn and its peers alike (default: 1)")
    options = parser.parse_args()
    # Set the thread counts before any library is imported and reads them.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "QULACS_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[variable] = str(options.threads)
    from benchmarks.harness import BenchmarkSkippedError, print_table

    module_names = [
        module.name
        for module in pkgutil.iter_modules([str(Path(__file__).parent)])
        if module.name[0] != "_" and not module.ispkg
    ]
    for module_name, _, case_name in (selection.partition(".") for selection in options.only or module_names):
        cases = {
            attribute_name.removeprefix("bench_"): function
            for attribute_name, function in vars(import_module(f"benchmarks.{module_name}")).items()
            if attribute_name.startswith("bench_")
        }
        if case_name and case_name not in cases:
            parser.error(f"{module_name} has the cases {', '.join(cases)}")
        for case in [case_name] if case_name else cases:
            print(f"\n## {module_name}.{case}, {options.threads} thread(s)\n", flush=True)
            try:
                print_table(cases[case]())
            except (BenchmarkSkippedError, ModuleNotFoundError) as reason:
                print(f"Skipped: {reason}")


if __name__ == "__main__":
    main()
