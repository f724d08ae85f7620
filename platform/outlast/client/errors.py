"""What a client raises, apart from `outlast.SpecError` for a bad spec and `TimeoutError` from a wait."""


class ClientError(Exception):
    pass


class ClusterUnavailable(ClientError):
    """No controller answers, or a local cluster could not start."""


class Unauthorized(ClientError):
    """The token is missing or wrong."""


class JobNotFound(ClientError):
    """Also raised for a schedule."""


class Refused(ClientError):
    """The request cannot be met as it stands, and changed nothing."""
