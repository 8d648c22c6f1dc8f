"""The package's exceptions."""


class DivergenceError(ValueError):
    """Training received or produced non-finite or diverging values.

    It is a ValueError so that rl-zoo3 prunes the trial and continues the study.
    """


class NonFiniteInputError(DivergenceError):
    """The env returned a non-finite reward or observation. The model has not trained on it."""


class ReplayTooLargeError(MemoryError, ValueError):
    """The replay buffer would exceed the available memory. As a ValueError, it prunes a trial."""
