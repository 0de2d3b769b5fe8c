"""Which samples and draws belong to a step, and loading them."""
