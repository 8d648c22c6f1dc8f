"""Target updates. Each rule is a value, and its state is explicit."""
