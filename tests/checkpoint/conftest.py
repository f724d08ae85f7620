import secrets
from contextlib import ExitStack, suppress

import pytest

from outlast_checkpoint import Checkpointer, CheckpointError, Keeper
from support import s3 as s3_support
from support.checkpoints import groups_of


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "run")


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with s3_support.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def proxy(s3_port, monkeypatch):
    """All S3 traffic of the test goes through it."""
    proxy = s3_support.Proxy(s3_port)
    for name, value in {**s3_support.CREDENTIALS, "AWS_ENDPOINT_URL": proxy.url}.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield proxy
    proxy.close()


@pytest.fixture
def s3_url(proxy):
    return f"s3://{s3_support.BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def start_keeper():
    """Keepers on made-up nodes, each with the `events` that it has reported."""
    with ExitStack() as stack:

        def start(node="a", **settings):
            events = []
            keeper = stack.enter_context(Keeper.start("127.0.0.1", node, "secret", events.append, **settings))
            keeper.events = events
            return keeper

        yield start


@pytest.fixture
def join(start_keeper):
    """A Checkpointer for each of some keepers, as one generation."""
    made = []

    def join(url, keepers, generation, others=(), **settings):
        ranks = [
            Checkpointer(url, group=group, **settings) for group in groups_of(keepers, generation, others)
        ]
        made.extend(ranks)
        return ranks

    yield join
    for rank in made:
        with suppress(CheckpointError):
            rank.close()
