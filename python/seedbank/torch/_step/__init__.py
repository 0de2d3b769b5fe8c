"""Putting a step together from its passes and its update."""
