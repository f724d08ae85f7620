"""A service's own token, which lets its holder call that service and nothing else."""

import hashlib
import hmac


def service_token(cluster_token: str, name: str) -> str:
    """It goes by the name, so that callers need no new one when a service is submitted again."""
    return hmac.new(cluster_token.encode(), f"service:{name}".encode(), "sha256").hexdigest()


def digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def accepted_digests(cluster_token: str, name: str) -> list[str]:
    return [digest(token.encode()) for token in (cluster_token, service_token(cluster_token, name))]
