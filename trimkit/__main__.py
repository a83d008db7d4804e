"""The entry point of `trimkit` and `python -m trimkit`."""

import os
import signal


def main() -> None:
    # Importing the CLI takes over 0.1 s. Outside a command there is nothing to clean up.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda received_signal, _: os._exit(128 + received_signal))
    from trimkit import cli

    cli.main()


if __name__ == "__main__":
    main()
