"""The simulation methods. `method_registry` lists them."""
