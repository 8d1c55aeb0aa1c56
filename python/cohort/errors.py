"""What a failed call raises."""

import enum


class Code(enum.IntEnum):
    """The status codes of Abseil and gRPC."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(RuntimeError):
    """A failure in Cohort. `absent_ranks` are those that it names as silent or lost."""

    def __init__(
        self, message: str, code: Code = Code.UNKNOWN, absent_ranks: tuple[int, ...] = ()
    ) -> None:
        super().__init__(message)
        self.code = code
        self.absent_ranks = absent_ranks


class StaleError(Error):
    """The handle's resource has been released."""


class DeadlineError(Error):
    """Other ranks, NCCL or the GPU took too long."""
