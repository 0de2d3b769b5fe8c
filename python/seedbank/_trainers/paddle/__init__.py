"""Exact training under `paddle.Model.fit`. Nothing here imports torch."""
