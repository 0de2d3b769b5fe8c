"""Fitting a job into Lightning's loops.

Lightning comes as `lightning.pytorch` and as `pytorch_lightning`, whose classes are distinct. So
nothing here imports it, and `pl` is whichever of the two the user has.
"""
