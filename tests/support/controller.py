"""The real controller and its real HTTP server, without Ray. The test plays the nodes and the supervisors."""

import asyncio
import socket
import threading

import httpx
import uvicorn

from outlast.client import Client
from outlast.cluster.home import Home
from outlast.contract import Assignment, Directive, Report
from outlast.controller.api import create_app
from outlast.controller.capacity import Amount
from outlast.controller.core import Controller
from outlast.controller.fleet import Node, RayNode
from outlast.spec import JobSpec


class _Server(uvicorn.Server):
    """Stops at once, as a killed controller does. Uvicorn's own way takes a fifth of a second."""

    def __init__(self, config):
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self):
        await self.stopping.wait()

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class ServedController:
    def __init__(self, folder, nodes=3):
        self.folder = folder
        self.home = Home(folder / "home")
        self.home.create()
        self.home.create_token()
        self.workdir = folder / "code"
        self.workdir.mkdir()
        (self.workdir / "train.py").write_text("print('hello')\n")
        self.nodes = {}
        for name in "abcdefgh"[:nodes]:
            self.add_node(name)
        self.launched = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.client = Client(self.address, self.home.token())
        self.http = self.http_with(self.home.token())
        self.start()

    def http_with(self, token, path=""):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        fresh = httpx.Limits(max_keepalive_connections=0)
        return httpx.Client(
            base_url=self.address + path,
            headers=headers,
            limits=fresh,
            trust_env=False,
            verify=False,
            timeout=30,
        )

    def add_node(self, name, total=None):
        node = Node(RayNode(name, name, "127.0.0.1", total or Amount(cpu=1)), raylet_pid=1, ready=True)
        self.nodes[name] = node

    def start(self):
        self.core = Controller(self.home)
        self.core.nodes = self.nodes
        self.core.nodes_seen.set()
        self.core.launch = lambda job: self.launched.append((job.run.id, job.run.epoch))
        config = uvicorn.Config(create_app(self.core), log_level="warning", lifespan="off", ws="none")
        self._server, self._loop = _Server(config), asyncio.new_event_loop()
        serving = self._server.serve([self._listener.dup()])
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(serving,))
        self._thread.start()

    def stop(self):
        self._loop.call_soon_threadsafe(self._server.stopping.set)
        self._thread.join()
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._loop.run_until_complete(asyncio.sleep(0))
        self._loop.close()
        self.core.jobs.store.close()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.client.close()
        self.http.close()
        self.stop()
        self._listener.close()

    def act(self, change=lambda: None):
        """Make a change on the controller's own thread, as its loop would, and schedule."""

        async def run():
            change()
            self.core.schedule()

        self.run(run())

    def run(self, work):
        """Await a coroutine on the controller's own thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def spec(self, **keys):
        return JobSpec(**{"name": "job", "run": "python train.py", "workdir": self.workdir} | keys)

    def submit(self, **keys):
        return self.client.submit(self.spec(**keys))

    def supervisor(self, job_id):
        return Supervisor(self, job_id, max(epoch for id, epoch in self.launched if id == job_id))


class Supervisor:
    def __init__(self, served, job_id, epoch):
        self.secret = served.core.supervisor_secret(job_id, epoch)
        self.http = served.http_with(self.secret, f"/internal/jobs/{job_id}/{epoch}")
        self.assignment = Assignment.model_validate_json(
            self.http.get("/assignment").raise_for_status().content
        )
        self.progress = self.assignment.progress
        self._sequence = 0

    def send(self, *, again=False, **fields):
        self._sequence += not again
        of_report = {name: fields.pop(name) for name in fields.keys() & Report.model_fields.keys()}
        self.progress = self.progress.model_validate(dict(self.progress) | fields)
        report = Report(sequence=self._sequence, progress=self.progress, **of_report)
        return self.http.post("/report", content=report.model_dump_json())

    def report(self, **fields):
        """Takes the fields of `Report` and of `Progress`."""
        return Directive.model_validate_json(self.send(**fields).raise_for_status().content)
