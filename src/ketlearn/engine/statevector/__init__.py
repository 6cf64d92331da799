"""Pure states as vectors of amplitudes."""
