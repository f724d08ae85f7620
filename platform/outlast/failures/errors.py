"""Exceptions with which a script settles the class of its own failure."""

from typing import ClassVar, Self

INFRASTRUCTURE_NOTE = "Outlast treats this as an infrastructure failure."
APPLICATION_NOTE = "Outlast treats this as an application failure."


class _ClassifiedError(Exception):
    _note: ClassVar[str]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # The note is printed with the traceback, so a subclass is recognised where only text survives:
        # in a log, or when a DataLoader cannot rebuild its worker's exception.
        error = super().__new__(cls, *args)
        error.add_note(cls._note)
        return error


class InfrastructureError(_ClassifiedError):
    """The same code would succeed later or on another machine: recover, and go on."""

    _note = INFRASTRUCTURE_NOTE


class ApplicationError(_ClassifiedError):
    """This would fail again, whatever caused it: stop the job now."""

    _note = APPLICATION_NOTE
