"""Running an operator's repair command."""

import asyncio
import os
import signal
import tempfile
from collections.abc import Mapping
from contextlib import suppress


async def run_command(command: str, variables: Mapping[str, str], seconds: float) -> str:
    """Returns why it failed, or nothing. Facts reach it as variables, so none can become shell syntax."""
    with tempfile.TemporaryFile() as output:
        shell = await asyncio.create_subprocess_shell(
            command,
            env={**os.environ, **variables},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = await asyncio.wait_for(shell.wait(), seconds)
        except TimeoutError:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(shell.pid, signal.SIGKILL)
            return f"it did not finish within {seconds:g} s"
        output.seek(max(0, os.fstat(output.fileno()).st_size - 300))
        said = " ".join(output.read().decode(errors="replace").split())
        return f"it exited with code {code}: {said}" if code else ""
