"""One rank's place in one membership: its keeper, its partner, and the names of its saves."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from outlast_checkpoint.catalog import stamp_now
from outlast_checkpoint.errors import SaveInterruptedError
from outlast_checkpoint.group import Group, host_for, partners, this_node
from outlast_checkpoint.keeper import Keeper
from outlast_checkpoint.keeper.wire import Address
from outlast_checkpoint.link import Link
from outlast_checkpoint.manifest import checksum, compact_json
from outlast_checkpoint.storage import is_process_local


@dataclass
class Session:
    group: Group
    """With its keepers filled in."""
    name: str
    """The same on all ranks, and different for every other group of writers."""
    partner: int | None
    began: str
    next_save: int = 0


class Attachment:
    """Keeps a trainer attached to a keeper: the one that it was given, or one of its own."""

    def __init__(
        self,
        url: str,
        keeper: str | None,
        on_event: Callable[[dict[str, Any]], None],
        is_expecting: Callable[[], bool],
    ) -> None:
        self.session: Session | None = None
        self.own_keeper: Keeper | None = None
        self._url = url
        self._given = keeper
        self._on_event = on_event
        self._is_expecting = is_expecting
        self._link: Link | None = None
        self._token = ""

    @property
    def token(self) -> str:
        return (self._link and self._link.token) or self._token

    def join(self, group: Group) -> Session:
        seed: Any = [self._url, group.generation, group.keepers]
        if group.keepers:
            self._attach(group.keepers[group.rank])
        else:
            group, seed = self._discover(group)
        name = checksum(compact_json(seed))[:12] if group.world_size > 1 else secrets.token_hex(6)
        if self.session and self.session.name == name:
            self.session.group = group
            return self.session
        nodes = [Address.parse(keeper).node for keeper in group.keepers]
        self.session = Session(group, name, partners(nodes)[group.rank], stamp_now())
        self.notify({"op": "join", "session": name, "next_save": 0})
        return self.session

    def link(self) -> Link:
        """A dead keeper is replaced by whoever started it, at the address where the other ranks will look."""
        assert self._link and self.session, "join comes first"
        if self._link.is_lost:
            self._link.close()
            address = self._link.address
            if self.own_keeper:
                self.own_keeper.close()
                try:
                    self._start_keeper(
                        address.host, address.node, self._token, port=address.port, name=address.name
                    )
                except OSError as error:
                    raise SaveInterruptedError(
                        f"Could not replace the keeper, which died: {error}"
                    ) from error
            self._link = Link(address, self._url, self._on_event, self._is_expecting)
            self._link.send(
                {
                    "op": "join",
                    "session": self.session.name,
                    "next_save": self.session.next_save,
                    "again": True,
                }
            )
        return self._link

    def notify(self, message: dict[str, Any]) -> None:
        """For what a keeper that has died does not need to know."""
        with suppress(SaveInterruptedError):
            if self._link:
                self._link.send(message)

    def drain(self) -> None:
        if self._link:
            self._link.drain()

    def close(self, gently: bool = True) -> None:
        has_saved = self.session and self.session.next_save
        if gently and has_saved and self.own_keeper and self._link and not self._link.is_lost:
            self.own_keeper.flush()  # the other ranks' keepers may still be reading the last outcome
        if self._link:
            self._link.close()
        if self.own_keeper:
            self.own_keeper.close()
        self._link = self.own_keeper = None

    def _discover(self, group: Group) -> tuple[Group, str]:
        offers = group.exchange([this_node(), secrets.token_hex(16), secrets.token_hex(16)])
        _, token, seed = offers[0]
        if self._given:
            address = self._given
        elif self.own_keeper and self.own_keeper.alive and group.world_size == 1:
            address = self.own_keeper.address
        else:
            self.close()
            address = self._start_keeper(host_for([node for node, _, _ in offers], group), this_node(), token)
        self._attach(address)
        return replace(group, keepers=group.exchange(address)), seed

    def _attach(self, keeper: str) -> None:
        address = Address.parse(keeper)
        if self._link and self._link.address == address:
            return
        if self._link:
            self._link.close()
        self._link = Link(address, self._url, self._on_event, self._is_expecting)

    def _start_keeper(self, host: str, node: str, token: str, **place: Any) -> str:
        self.own_keeper = Keeper.start(host, node, token, in_thread=is_process_local(self._url), **place)
        self._token = token
        return self.own_keeper.address
