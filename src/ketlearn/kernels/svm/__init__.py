"""Support vector machines: the estimators, their solvers, and what training them costs."""
