"""The exceptions. Each has the message that the commands would print."""


class Error(Exception):
    """The base of all the others."""


class InvalidError(Error, ValueError):
    """A model, an input, an option or an edit is wrong."""


class NotFoundError(Error, FileNotFoundError):
    """A file does not exist, such as a model or its weights."""


class UnsupportedError(Error, NotImplementedError):
    """The request is right, but onnx-opt cannot do it; for one, it has no kernel for a node."""


class RefusedError(Error, RuntimeError):
    """It cannot be done as things stand: vendors are mixed, say, or a plan breaks a limit."""


class DeviceError(Error, RuntimeError):
    """The GPU that was asked for is not there."""


class ResourceError(Error, RuntimeError):
    """Memory or disk space has run out."""


class StaleError(Error, ReferenceError):
    """A node, value or graph has been erased, or is used outside the call that it was given to."""


class InternalError(Error, RuntimeError):
    """A fault of onnx-opt's, or of a pass that left the model malformed."""


class OnnxOptWarning(UserWarning):
    """What the commands print as a warning."""


_BY_CODE = {
    "INVALID_ARGUMENT": InvalidError,
    "OUT_OF_RANGE": InvalidError,
    "NOT_FOUND": NotFoundError,
    "UNIMPLEMENTED": UnsupportedError,
    "FAILED_PRECONDITION": RefusedError,
    "UNAVAILABLE": DeviceError,
    "RESOURCE_EXHAUSTED": ResourceError,
    "ABORTED": StaleError,
    "INTERNAL": InternalError,
    "CANCELLED": SystemExit,  # It ends a daemon thread quietly, once Python is exiting.
}


def _from_status(code: str, message: str) -> BaseException:
    return _BY_CODE.get(code, Error)(message)


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
