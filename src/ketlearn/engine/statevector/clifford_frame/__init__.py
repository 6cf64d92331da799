"""One state at a time, with its amplitudes in the lanes, in a Clifford frame where CX, CZ and swaps cost nothing."""
