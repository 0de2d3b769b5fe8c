"""Computing a step as DDP would with one rank for each slot, on any number of ranks."""
