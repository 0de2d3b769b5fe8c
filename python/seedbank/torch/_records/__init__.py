"""What a record of a step is made of, also inside a loader's worker."""
