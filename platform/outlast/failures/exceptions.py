"""The kind of failure that an exception stands for, whether it was captured or read from a log."""

import errno
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from outlast.failures.capturing import ExceptionLink
from outlast.failures.phrases import kinds_in
from outlast.failures.signals import kind_of_signal, reported_signal
from outlast.failures.verdicts import ECHO_KINDS, HARDWARE_KINDS, KINDS, FailureClass

_EVIDENCE_CHARACTERS = 500


def _by_name(kinds: dict[str, str]) -> dict[str, str]:
    return {name: kind for kind, names in kinds.items() for name in names.split()}


_DECLARED = {"InfrastructureError": "declared_infrastructure", "ApplicationError": "declared_application"}
_WHATEVER_THE_MESSAGE = _by_name(
    {
        "checkpoint_mismatch": "CheckpointMismatchError",
        "checkpoint_corrupt": "CheckpointCorruptError",
        "storage_denied": "StorageDeniedError",
        "storage_transient": "StorageUnavailableError",
        "nan_loss": "NonFiniteLossError",
        "collective_mismatch": "CollectiveMismatchError",
    }
)
# Neither a machine nor a network raises these, so any alarming words in their messages are the user's own.
_BUGS = _by_name(
    {
        "exception": "ArithmeticError AssertionError AttributeError IndentationError IndexError KeyError "
        "LookupError NameError NotImplementedError OverflowError RecursionError StopIteration SyntaxError "
        "TypeError UnboundLocalError UnicodeDecodeError UnicodeEncodeError ValueError ZeroDivisionError "
        "JSONDecodeError IsADirectoryError NotADirectoryError FileExistsError ValidationError",
        "missing_module": "ImportError ModuleNotFoundError",
        "missing_file": "FileNotFoundError",
        "permission_denied": "PermissionError",
    }
)
_UNLESS_THE_MESSAGE_SAYS_MORE = _by_name(
    {
        "host_oom": "MemoryError",
        "cuda_oom": "OutOfMemoryError",
        "credentials": "NoCredentialsError GatedRepoError DefaultCredentialsError AuthenticationError",
        "environment_setup": "RuntimeEnvSetupError",
        "peer_lost": "DistNetworkError RendezvousConnectionError RendezvousClosedError BrokenPipeError",
        "collective_timeout": "DistStoreError RendezvousTimeoutError",
        "collective_error": "DistBackendError DistError",
        "network": "ConnectionError ConnectionResetError ConnectionRefusedError ConnectionAbortedError gaierror "
        "ConnectError ConnectTimeout ConnectTimeoutError ReadError ReadTimeout ReadTimeoutError ProtocolError "
        "RemoteProtocolError ChunkedEncodingError EndpointConnectionError ConnectionClosedError "
        "ResponseStreamingError IncompleteReadError ClientConnectorError ClientPayloadError ClientOSError "
        "ServerTimeoutError FSTimeoutError SSLEOFError",
        "worker_lost": "ObjectLostError ActorUnavailableError",
        "child_died": "BrokenProcessPool WorkerCrashedError ActorDiedError RayActorError",
        "timeout": "TimeoutError TimeoutExpired timeout",
        "signal": "KeyboardInterrupt",
    }
)
_LAUNCHER_ERRORS = {"ChildFailedError", "ProcessExitedException", "ProcessRaisedException", "SystemExit"}
_PASSES_IT_ON = re.compile(
    r"caught \w+ in (?:dataloader|replica|pin memory)|returned non-zero exit status|^ray::", re.IGNORECASE
)
_ONLY_SAYS_WHAT_FAILED = re.compile(
    r"\b(?:fail(?:ed|ure)|could ?n[o']t|unable to|error (?:while|during|in)|giving up|gave up|abort)", re.IGNORECASE
)
# Libraries that report an outage or a missing GPU with the type of a bug.
_OUTAGE_AS_BUG = re.compile(r"check your (?:internet )?connection|connection error, and we cannot", re.IGNORECASE)


class Weight(IntEnum):
    """How much a finding says about the first cause."""

    LAUNCHER = 0
    """Only that some other process failed."""
    ECHO = 1
    UNCLEAR = 2
    SYMPTOM = 3
    """An error that says what failed but not why."""
    CAUSE = 4
    HARDWARE = 5
    DECLARED = 6


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    weight: Weight
    is_bug: bool = False
    """Raised with a type that only a mistake in the job produces."""

    @property
    def failure_class(self) -> FailureClass:
        return KINDS[self.kind][0]


def finding_of_kind(kind: str, evidence: str, *, is_bug: bool = False) -> Finding:
    if kind in _DECLARED.values():
        weight = Weight.DECLARED
    elif kind in HARDWARE_KINDS:
        weight = Weight.HARDWARE
    elif kind in ECHO_KINDS:
        weight = Weight.ECHO
    else:
        weight = Weight.UNCLEAR if KINDS[kind][0] is FailureClass.AMBIGUOUS else Weight.CAUSE
    return Finding(kind, shorten(evidence), weight, is_bug)


def finding_of_text(text: str, evidence: str) -> Finding | None:
    """What words alone say: a known phrase, or the signal of which some process died."""
    kind = next(iter(kinds_in(text)), None)
    if kind in (None, "child_died") and (number := reported_signal(text)):
        # A launcher ends the other ranks with SIGTERM, so that signal is a cause only when nothing else is.
        return Finding(kind_of_signal(number), shorten(evidence), Weight.UNCLEAR)
    return finding_of_kind(kind, evidence) if kind else None


def shorten(text: str) -> str:
    text = text.strip().partition("\n")[0]
    return text if len(text) <= _EVIDENCE_CHARACTERS else text[: _EVIDENCE_CHARACTERS - 3] + "..."


def finding_of_exception(link: ExceptionLink) -> Finding:
    types, message = link["types"], link["message"].partition("\nException raised from")[0]
    headline = f"{types[0]}: {message.strip()}" if message.strip() else types[0]
    if kind := _lookup(types, _DECLARED) or _lookup(types, _WHATEVER_THE_MESSAGE):
        return finding_of_kind(kind, headline)
    if "OSError" in types and link["errno"] in errno.errorcode:
        message += "\n" + os.strerror(link["errno"] or 0)
    said = finding_of_text(f"{types[0]}: {message}", headline)

    nearest_known = next((name for name in types if name in _BUGS or name in _UNLESS_THE_MESSAGE_SAYS_MORE), "")
    if nearest_known in _BUGS:
        if said and (said.kind == "gpu_unavailable" or _OUTAGE_AS_BUG.search(message)):
            return said
        if said and said.failure_class is FailureClass.APPLICATION:
            return finding_of_kind(said.kind, headline, is_bug=said.kind not in ("nan_loss", "storage_denied"))
        return finding_of_kind(_BUGS[nearest_known], headline, is_bug=True)
    usual = _UNLESS_THE_MESSAGE_SAYS_MORE.get(nearest_known)
    if said and not (usual in ECHO_KINDS and said.kind == "network" and not _is_unreachable(message)):
        return said
    if usual:
        return finding_of_kind(usual, headline)
    if types[0] in _LAUNCHER_ERRORS or _PASSES_IT_ON.search(message):
        return Finding("nonzero_exit", shorten(headline), Weight.LAUNCHER)
    is_symptom = not message.strip() or _ONLY_SAYS_WHAT_FAILED.search(message)
    return Finding("exception", shorten(headline), Weight.SYMPTOM if is_symptom else Weight.CAUSE)


def _is_unreachable(message: str) -> bool:
    return bool(re.search("no route to host|network is|name resolution", message, re.IGNORECASE))


def _lookup(types: Sequence[str], kinds: dict[str, str]) -> str | None:
    return next((kinds[name] for name in types if name in kinds), None)


def combine(outer: Finding, inner: Finding, relation: str) -> Finding:
    """The finding for `outer`, given that it was raised from `inner` (`cause`) or while handling it."""
    if outer.weight is Weight.DECLARED:
        return outer
    if inner.weight is Weight.DECLARED:
        return outer if outer.is_bug and relation == "context" else inner
    if inner.weight is Weight.HARDWARE or outer.weight is Weight.LAUNCHER:
        return inner
    if outer.weight is Weight.ECHO:
        # Either clean-up failed after a bug, or a peer died while this rank handled something harmless.
        return inner if inner.failure_class is FailureClass.APPLICATION and inner.kind != "missing_file" else outer
    if inner.weight is Weight.ECHO and (outer.kind == "exception" or outer.is_bug):
        return inner  # Clean-up code tripped after a peer died.
    if outer.kind == "exception" and inner.kind != "exception" and (relation == "cause" or not outer.is_bug):
        return inner if relation == "cause" or not inner.is_bug else outer
    if outer.weight is Weight.UNCLEAR and inner.kind not in ("exception", "timeout") and relation == "cause":
        return inner
    if outer.kind == "network" and inner.kind in ("credentials", "missing_file", "bad_config") and not inner.is_bug:
        return inner  # A client that says "check your connection" whatever the server answered.
    return outer
