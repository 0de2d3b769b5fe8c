"""Fitting a job into the loop of Hugging Face's `Trainer`."""
