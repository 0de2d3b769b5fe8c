"""A member's side of a run on a server."""
