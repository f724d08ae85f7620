"""The `platform` command. Nothing here may import Ray or torch: `platform status` must feel instant."""

import gc
import sys


def main() -> None:
    # Most of a command's time goes to imports. A quarter of that would go to collecting garbage and to
    # httpx's own command line, which httpx does without if it cannot be imported.
    gc.disable()
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    from outlast.cli.app import run

    gc.freeze()
    gc.enable()
    run()
