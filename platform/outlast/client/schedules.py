"""A handle on one schedule."""

from outlast.client.connection import Connection
from outlast.controller.messages import ScheduleStatus


class Schedule:
    def __init__(self, connection: Connection, status: ScheduleStatus) -> None:
        self._connection, self.name = connection, status.name

    def __repr__(self) -> str:
        return f"Schedule({self.name!r})"

    def status(self) -> ScheduleStatus:
        return ScheduleStatus.model_validate_json(self._request("GET", ""))

    def pause(self) -> ScheduleStatus:
        return ScheduleStatus.model_validate_json(self._request("POST", "/pause"))

    def resume(self) -> ScheduleStatus:
        """Firings that fell due during the pause are not made up for."""
        return ScheduleStatus.model_validate_json(self._request("POST", "/resume"))

    def remove(self) -> None:
        """Runs that it has started go on."""
        self._request("DELETE", "")

    def _request(self, method: str, path: str) -> bytes:
        return self._connection.request(method, f"/schedules/{self.name}{path}")
