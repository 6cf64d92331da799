"""`ketlearn.compare_models`: any estimators on any data sets, with the statistics of `studies.verdict`."""
