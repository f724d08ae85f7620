"""The `platform` command. Nothing here may import Ray or torch: `platform status` must feel instant."""


def main() -> None:
    from outlast.cli.app import run

    run()
