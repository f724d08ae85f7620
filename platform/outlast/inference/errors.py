"""What a served class may raise."""


class BadRequest(Exception):
    """The caller is at fault, and gets status 400 with this message."""
