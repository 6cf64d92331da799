"""Studies of time series and of labelled sequences."""
