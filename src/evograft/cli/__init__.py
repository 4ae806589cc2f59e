"""The `evograft` command."""

import gc


def main() -> None:
    # What is imported lives until the exit, so searching it for garbage only slows the start.
    gc.disable()
    from evograft.cli.app import run

    gc.freeze()
    gc.enable()
    run()
