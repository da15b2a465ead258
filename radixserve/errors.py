"""The errors that users see. Each is shown as its message alone."""

from collections.abc import Iterator
from contextlib import contextmanager


class LoadError(Exception):
    """The model cannot be served with these files and options."""


class RequestError(ValueError):
    """A request is invalid. `param` names the field at fault, and `code` is OpenAI's."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class RequestFailed(RuntimeError):
    """A valid request could not be answered, and would most likely fail again."""


@contextmanager
def load_errors(context: str) -> Iterator[None]:
    """Report a library's failure on the user's files in one line. Their errors have no common base."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"{context}: {' '.join(str(error).split())}") from error
