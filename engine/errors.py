"""The errors that users see. Each message names the cause and the fix, and needs no traceback."""


class NibbleError(Exception):
    """The base class of Nibble's errors."""


class ConfigError(NibbleError, ValueError):
    """An option that cannot work."""


class CheckpointError(NibbleError):
    """A model whose files are missing, damaged or of a kind that Nibble does not read."""


class RequestError(NibbleError, ValueError):
    """An invalid request. `param` names the field at fault. Other requests are not affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(NibbleError, RuntimeError):
    """The engine did not start, or has stopped."""


class KernelFault(EngineError):
    """Kernels failed their self-check. The ranks' supervisor restarts the ranks without them."""

    def __init__(self, kernel: str, message: str, failures: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.kernel = kernel
        self.failures = failures or {kernel: message}  # What went wrong with each of them.
