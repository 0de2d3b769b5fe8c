"""Random tensors that are the same on any sharding and device."""
