"""One module for each command. The parameter names of a command's function are its option names."""
