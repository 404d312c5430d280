"""The `hasten` command."""

import os
import signal
import sys

from . import _native
from .jobs import COMMAND, ENDS_WITH_PARENT


def main() -> None:
    # Python's handler would only note the signal, and no Python runs until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.environ.pop(ENDS_WITH_PARENT, None):
        _native.end_with_parent()
    # Scripts are launched with the Python that has this package, whether or not its environment is active.
    os.environ.setdefault("PYTHON_EXEC", sys.executable)
    _native.announce_python(sys.executable, sys.path, None)
    sys.exit(_native.run_command(COMMAND, sys.argv[1:]))


if __name__ == "__main__":
    main()
