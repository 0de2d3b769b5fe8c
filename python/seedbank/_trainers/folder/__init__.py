"""The folders in which a job keeps its checkpoints, under either trainer."""
