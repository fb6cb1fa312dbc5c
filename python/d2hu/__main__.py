"""The `d2hu` command."""

import signal
import sys

from d2hu import _native


def main() -> int:
    # Python's own handlers would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["d2hu", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
