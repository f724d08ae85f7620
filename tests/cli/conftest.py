from contextlib import closing

import pytest

from support.controller import ServedController


@pytest.fixture
def served(tmp_path):
    with closing(ServedController(tmp_path)) as controller:
        yield controller
