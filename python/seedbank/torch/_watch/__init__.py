"""Recording steps for `seedbank diff`."""
