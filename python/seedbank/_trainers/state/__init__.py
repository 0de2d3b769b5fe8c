"""Saving whatever training has moved, beside what the trainer saves itself.

The job is walked when training starts, and again at each save. What differs between the two walks is
its state, and goes into the checkpoint.
"""
