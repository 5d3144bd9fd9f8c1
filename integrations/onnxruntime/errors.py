"""The exceptions that applications of ONNX Runtime catch. Each is a `tensorkiln.Error` too."""

from ...runtime.errors import Error


class Fail(Error):
    """The work could not be done."""


class InvalidArgument(Error):
    """A name, a type or a shape does not suit the model."""


class NoSuchFile(Error):
    """The model's file cannot be read."""


class InvalidProtobuf(Error):
    """The data is not a model."""


class InvalidGraph(Error):
    """The model breaks the rules of ONNX."""


class Unsupported(Error):
    """The model or an option needs something that Tensorkiln lacks."""


class RuntimeException(Error):
    """An operator refused its inputs."""


class EPFail(Error):
    """None of the providers asked for can run the model."""


class ModelLoadCanceled(Error):
    """`SessionOptions.set_load_cancellation_flag` stopped the session from being made."""


# ONNX Runtime picks among these bases operator by operator, so a handler of any of them must be reached.
class RunFailure(InvalidArgument, Fail, RuntimeException):
    """The model cannot run on these inputs."""


class CompileFailure(InvalidGraph, Unsupported, Fail):
    """The model cannot be compiled."""


class NotAModel(InvalidProtobuf, InvalidArgument):
    """The data is empty, damaged or of another format."""


# Where ONNX Runtime raises one of Python's own.
class BadValue(InvalidArgument, ValueError):
    """An input is missing, or an argument has no meaning."""


class BadType(InvalidArgument, TypeError):
    """An argument is of the wrong class."""


class Misuse(Error, RuntimeError):
    """A binding, a value or an option was used in a way that cannot work."""


CAUGHT_BY_APPLICATIONS: dict[str, type[Error]] = {
    "Fail": Fail,
    "InvalidArgument": InvalidArgument,
    "NoSuchFile": NoSuchFile,
    "InvalidProtobuf": InvalidProtobuf,
    "InvalidGraph": InvalidGraph,
    "NotImplemented": Unsupported,
    "RuntimeException": RuntimeException,
    "EPFail": EPFail,
    "ModelLoadCanceled": ModelLoadCanceled,
} | {
    # Never raised here, but imported.
    name: type(name, (Error,), {})
    for name in ("DeviceReset", "EngineError", "ModelLoaded", "ModelRequiresCompilation", "NoModel", "NotFound")
}
