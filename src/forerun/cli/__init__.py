"""The `forerun` command."""

import sys


def main() -> None:
    """Runs a command. What the user can put right is reported in one line."""
    try:
        from forerun.cli.app import run
    except ModuleNotFoundError as error:
        sys.exit(f"forerun: error: the command line needs the [hf] extra: {error}")
    run()
