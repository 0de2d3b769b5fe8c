"""What makes a torch loop's weights the same on any number of ranks. Importing it imports torch."""

from seedbank.torch._data.loader import Loader
from seedbank.torch._data.step import Step
from seedbank.torch._step.gradient_sum import GradientSum

__all__ = ["GradientSum", "Loader", "Step"]
