"""The libraries whose generators and arrays we know. This imports none of them."""

NAMES = ("torch", "paddle", "numpy", "random", "cv2", "numba", "cupy")


def library_of(value: object) -> str:
    """Returns the known library that the class of `value` or its first known base comes from.

    It returns an empty string if there is none.
    """
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in NAMES), "")


def refuse_paddle(model: object, taker: str, remedy: str = "") -> None:
    """Raises `TypeError` if a model of Paddle's is given to something that takes only torch's."""
    if library_of(model) == "paddle":
        raise TypeError(
            f"{taker} takes a torch module, and {type(model).__name__} is Paddle's; train it with "
            f"paddle.Model.fit and the callback seedbank.paddle.ExactFit{remedy}"
        )
