"""The errors that are the user's to fix. Each is shown as its message alone."""


class LoadError(Exception):
    """The model cannot be served with these files and options."""


class RequestError(ValueError):
    """A request is invalid. `param` names the field at fault, and `code` is OpenAI's."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
