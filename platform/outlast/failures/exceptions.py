"""The kind of failure that an exception stands for, whether it was captured or read from a log."""

import errno
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from outlast.failures.capturing import ExceptionLink
from outlast.failures.findings import Finding, Weight, finding_of_kind, finding_of_text, shorten


def _by_name(kinds: dict[str, str]) -> dict[str, str]:
    return {name: kind for kind, names in kinds.items() for name in names.split()}


_DECLARED = {"InfrastructureError": "declared_infrastructure", "ApplicationError": "declared_application"}
_WHATEVER_THE_MESSAGE = _by_name(
    {
        "checkpoint_mismatch": "CheckpointMismatchError",
        "checkpoint_corrupt": "CheckpointCorruptError",
        "storage_denied": "StorageDeniedError",
        "storage_transient": "StorageUnavailableError",
        "worker_lost": "SaveInterruptedError",
        "nan_loss": "NonFiniteLossError",
        "collective_mismatch": "CollectiveMismatchError",
        "collective_deadlock": "CollectiveDeadlockError",
        "collective_timeout": "CollectiveTimeoutError",
        "peer_lost": "CollectivePeerError",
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
        "network": "ConnectionError ConnectionResetError ConnectionRefusedError ConnectionAbortedError "
        "gaierror ConnectError ConnectTimeout ConnectTimeoutError ReadError ReadTimeout "
        "ReadTimeoutError ProtocolError RemoteProtocolError ChunkedEncodingError "
        "EndpointConnectionError ConnectionClosedError ResponseStreamingError IncompleteReadError"
        " ClientConnectorError ClientPayloadError ClientOSError ServerTimeoutError FSTimeoutError"
        " SSLEOFError ServiceRequestError ServiceResponseError",
        "worker_lost": "ObjectLostError OwnerDiedError ActorUnavailableError LocalRayletDiedError",
        "child_died": "BrokenProcessPool WorkerCrashedError ActorDiedError RayActorError",
        "timeout": "TimeoutError TimeoutExpired timeout",
        "signal": "KeyboardInterrupt",
    }
)
_WRAPPERS = {
    *("ChildFailedError", "ProcessRaisedException", "CheckpointException", "RetryError", "SystemExit"),
    *("RayTaskError", "TrainingFailedError", "WorkerGroupError", "TuneError", "ExceptionGroup"),
}
_PASSES_IT_ON = re.compile(
    r"caught \w+ in (?:dataloader|replica|pin memory)|^\W*ray::"
    r"|returned non-zero exit status|terminated with exit code"
)
_ONLY_SAYS_WHAT_FAILED = re.compile(
    r"^\s*$|\b(?:fail(?:ed|ure)|could ?n[o']t|can't|unable to|error (?:while|during|in)|giving up"
    r"|gave up|abort|exited|cuda\b|cudnn|cublas)"
)
# Libraries that report an outage with the type of a bug.
_OUTAGE_AS_BUG = re.compile(
    r"check your (?:internet )?connection|connection error, and we cannot|^host not found: "
)
_UNREACHABLE = re.compile("no route to host|network is|name resolution|name or service not known")
_PIPE_ERRORS = {
    "ConnectionResetError",
    "ConnectionRefusedError",
    "BrokenPipeError",
    "EOFError",
    "FileNotFoundError",
}


def finding_of_exception(link: ExceptionLink) -> Finding:
    types, message = link["types"], link["message"].partition("\nException raised from")[0].strip()
    headline = shorten(f"{types[0]}: {message}" if message else types[0])
    if kind := _lookup(types, _DECLARED) or _lookup(types, _WHATEVER_THE_MESSAGE):
        return finding_of_kind(kind, headline)
    if types[0] in _PIPE_ERRORS and link["raised_in"].endswith("multiprocessing/connection.py"):
        return Finding("child_died", headline, Weight.ECHO)
    if "OSError" in types and (number := link["errno"]) and number in errno.errorcode:
        message += "\n" + os.strerror(number)
    message = message.lower()
    finding = _read(types, message, link["raised_in"], headline)
    if _PASSES_IT_ON.search(message) or (types[0] in _WRAPPERS and finding.kind == "exception"):
        return replace(finding, weight=Weight.WRAPPER, is_bug=False)
    return finding


def _read(types: Sequence[str], message: str, raised_in: str, headline: str) -> Finding:
    said = finding_of_text(f"{types[0]}: {message}", headline)
    nearest = next((name for name in types if name in _BUGS or name in _UNLESS_THE_MESSAGE_SAYS_MORE), "")
    if nearest in _BUGS:
        if said and (said.kind == "gpu_unavailable" or _OUTAGE_AS_BUG.search(message)):
            return said
        if said and said.is_application:
            return replace(said, is_bug=said.kind not in ("nan_loss", "storage_denied"))
        return finding_of_kind(_BUGS[nearest], headline, is_bug=True)

    usual = _UNLESS_THE_MESSAGE_SAYS_MORE.get(nearest)
    is_collective = nearest.startswith(("Dist", "Rendezvous")) or re.search("c10d|rendezvous", raised_in)
    if said and is_collective and said.kind in ("network", "timeout") and not _UNREACHABLE.search(message):
        return finding_of_kind("peer_lost" if said.kind == "network" else "collective_timeout", headline)
    if said and not (said.kind == "timeout" and usual):
        return said
    if usual:
        return finding_of_kind(usual, headline)
    return Finding(
        "exception", headline, Weight.SYMPTOM if _ONLY_SAYS_WHAT_FAILED.search(message) else Weight.CAUSE
    )


def _lookup(types: Sequence[str], kinds: dict[str, str]) -> str | None:
    return next((kinds[name] for name in types if name in kinds), None)


def combine(outer: Finding, inner: Finding, relation: str) -> Finding:
    """The finding for `outer`, given that it was raised from `inner` (`cause`) or while handling it."""
    is_bug_in_handler = outer.is_bug and relation == "context"
    if outer.weight is Weight.DECLARED:
        return outer
    if inner.weight is Weight.DECLARED:
        return outer if is_bug_in_handler else inner
    if inner.weight is Weight.HARDWARE or (outer.weight is Weight.WRAPPER and inner.weight > Weight.WRAPPER):
        return inner
    if outer.weight is Weight.ECHO:
        # Either clean-up failed after an error, or this rank was waiting for a peer to write a file.
        return inner if inner.weight >= Weight.CAUSE and inner.kind != "missing_file" else outer
    if inner.weight is Weight.ECHO and (outer.kind == "exception" or outer.is_bug):
        return inner  # Clean-up tripped after a peer died.
    if outer.kind == "exception" or (outer.weight is Weight.UNCLEAR and relation == "cause"):
        says_more = inner.kind not in ("exception", "timeout") and (relation == "cause" or not inner.is_bug)
        return inner if says_more and not is_bug_in_handler else outer
    if outer.kind == "missing_file" and relation == "cause" and inner.is_infrastructure:
        return inner  # fsspec's HTTP filesystem says "not found" whatever went wrong.
    if (
        outer.kind == "network"
        and inner.kind in ("credentials", "missing_file", "bad_config")
        and not inner.is_bug
    ):
        return inner  # Clients say "check your connection" whatever the server answered.
    return outer
