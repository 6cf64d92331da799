"""The components of a forecaster: classical adjustments, base forecasts, the closed loop and intervals."""
