"""The reasons for which the broker ends a peer's stream. Each has a gRPC status of its own."""

import grpc


class Refused(Exception):
    """This peer cannot take part in the run. Its stream is ended with the message."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Replaced(Refused):
    """Another process has this one's place. A new process would be let in."""

    code = grpc.StatusCode.ABORTED


class Superseded(Refused):
    """A later stream has this one's place. It may be the same process's, which may connect again."""

    code = grpc.StatusCode.UNAVAILABLE
