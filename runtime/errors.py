"""The ways in which Tensorkiln says no."""


class Error(Exception):
    """The base class of every refusal. Its message names the cause and, where there is one, the remedy."""


class ModelError(Error):
    """The model is invalid, or uses something that cannot be compiled."""


class InputError(Error):
    """The model cannot run on these inputs."""


class FileError(Error):
    """A file cannot be read or written, or is not what it should be."""


class Unfit(Exception):
    """Why a value cannot be fed, on its way to the code that knows which input it was for."""

    def __init__(self, found: str, remedy: str) -> None:
        super().__init__(found, remedy)
