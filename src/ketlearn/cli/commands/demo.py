from pathlib import Path

from ketlearn.cli.options import OutputDirectory, Seed
from ketlearn.cli.terminal import progress, run_study_and_write_report
lazy from ketlearn.studies.tables.demo import load_demo_table
lazy from ketlearn.studies.tables.fit import fit_table
lazy from ketlearn.studies.tables.kernel_learner import KernelLearner


def run_demo_command(out: OutputDirectory = Path("ketlearn-demo"), seed: Seed = 0) -> None:
    """Run `fit` on real data, at 30 qubits.

    The data is the Wisconsin breast cancer table that scikit-learn ships.
    """
    run_study_and_write_report(
        lambda: fit_table(load_demo_table(), KernelLearner(), seed, progress),
        out,
        inputs=[],
        output_names=["model.ketlearn"],
    )
