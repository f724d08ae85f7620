class NonFiniteLossError(ArithmeticError):
    """A micro-batch gave a NaN or infinite loss or gradient, and the machine is not to blame."""


class LoopUsageError(RuntimeError):
    """The script uses the loop in a way that would train wrongly."""


class Interrupted(Exception):
    """The group is no more. The loop regroups; the script never sees this."""
