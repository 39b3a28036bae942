"""The errors that torchtailor raises on purpose."""


class TailorError(Exception):
    """The base of all our errors. The message names the cause and, where there is one, the remedy."""


class InputError(TailorError, ValueError):
    """An argument, a model's name or a file is not usable."""


class TraceError(TailorError):
    """The model could not be run or captured with these inputs."""


class UnsupportedTorchError(TailorError):
    """A private part of torch that this needs is missing, or behaves otherwise than in known releases."""


class PlanError(TailorError):
    """A plan does not suit this model or call, or failed its verification."""


class SplitWarning(UserWarning):
    """Code that was meant for a back end runs in PyTorch. Its results are right."""


class BudgetError(TailorError):
    """No plan reaches the budget. `minimum` is a budget, in bytes, that succeeds."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message, minimum)
        self.minimum = minimum

    def __str__(self) -> str:
        return str(self.args[0])
