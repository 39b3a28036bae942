"""The errors that torchtailor raises on purpose."""


class TailorError(Exception):
    """The base of all our errors. The message names the cause and, where there is one, the remedy."""


class InputError(TailorError, ValueError):
    """An argument, a model's name or a file is not usable."""


class TraceError(TailorError):
    """The model could not be run or captured with these inputs."""
