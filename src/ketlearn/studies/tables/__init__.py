"""Studies of a table: fit, predict and screen."""
