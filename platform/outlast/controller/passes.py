"""Credentials that open less than the cluster's token does. A new token voids them all. No clock."""

import hmac
import secrets

TICKET_SECONDS = 10 * 60
SESSION_SECONDS = 7 * 24 * 3600
MOST_TICKETS = 1000


def same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


class Passes:
    def __init__(self, token: str) -> None:
        self._token = token
        self._tickets: dict[str, float] = {}
        """When each expires, by its signature, so that the time of a look-up tells nothing of a ticket."""
        self.metrics_token = self._sign("metrics")

    def new_ticket(self, now: float) -> str:
        """Good for one session. It travels in a link, so it must be worthless once it is in a history."""
        ticket = secrets.token_hex(16)
        self._tickets[self._sign(f"ticket {ticket}")] = now + TICKET_SECONDS
        if len(self._tickets) > MOST_TICKETS:
            del self._tickets[next(iter(self._tickets))]
        return ticket

    def redeem(self, ticket: str, now: float) -> bool:
        return now < self._tickets.pop(self._sign(f"ticket {ticket}"), 0.0)

    def new_session(self, now: float) -> str:
        """Signed rather than stored, so an open page outlasts the controller."""
        expiry = int(now + SESSION_SECONDS)
        return f"{expiry}.{self._sign(f'session {expiry}')}"

    def is_session(self, given: str, now: float) -> bool:
        expiry, _, signature = given.partition(".")
        return same(signature, self._sign(f"session {expiry}")) and now < int(expiry)

    def _sign(self, text: str) -> str:
        # A supervisor's secret is signed with the same key, and its job's id holds no space.
        return hmac.new(self._token.encode(), f"pass {text}".encode(), "sha256").hexdigest()
