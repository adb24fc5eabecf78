"""The one exception that stands for bad input, as opposed to a fault in pbprior."""


class PBPriorError(ValueError):
    """The message names the cause and the remedy. The command line prints it with no traceback."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise PBPriorError(message)


TUNING = (
    "Try settings with --data.limit (in Python, data.limit), on examples that the prior may see: "
    "tuning on all the data makes the bound false."
)
