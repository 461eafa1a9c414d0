"""Everything that Swapline raises."""


class Error(Exception):
    """`code` says what kind. `errno`, `id` and `file` are None where they do not apply."""

    def __init__(
        self,
        message: str,
        code: str = "io",
        errno: int | None = None,
        id: str | None = None,
        file: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.errno = errno
        self.id = id
        self.file = file


class InvalidArgumentError(Error, ValueError):
    """Bad input, refused before anything changed. It is a ValueError too, as in torch."""

    def __init__(self, message: str, id: str | None = None) -> None:
        super().__init__(message, "invalid_argument", id=id)


def from_engine(message: str, code: str, errno: int, id: str, file: str) -> Error:
    if code == "invalid_argument":
        return InvalidArgumentError(message, id or None)
    return Error(message, code, errno or None, id or None, file or None)
