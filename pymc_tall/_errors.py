"""The errors and the warning that users can catch."""


class NotTallError(ValueError):
    """The model is not a base plus a sum over rows, or is past a size limit.

    The message names the operation or variable at fault and says what to use instead.
    """


class BadDataError(ValueError):
    """A row cannot be used: it holds a NaN, a value outside the support or a bad index.

    The message names the variable and the row, counted from 0.
    """


class TallWarning(UserWarning):
    """Sampling goes on, but it will be slow or the result needs a second look."""
