"""The libraries, once their versions have been checked."""

from typing import Any

from seedbank._trainers import versions

transformers: Any = versions.imported("transformers")
accelerate: Any = versions.imported("accelerate")
