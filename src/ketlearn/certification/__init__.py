"""Test whether several sources emit the same quantum state, by nested weak Schur sampling."""

from ketlearn.certification.identity import IdentityResult, identity_test, sample_statistic
from ketlearn.certification.moments import Moments, copies_needed, statistic_moments

__all__ = ["IdentityResult", "Moments", "copies_needed", "identity_test", "sample_statistic", "statistic_moments"]
