"""What `hasten launch --engine hasten` starts: `python -m hasten.compat [-m] PROGRAM ARGUMENTS`."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

from . import install_on_import


def main() -> None:
    install_on_import()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    del sys.argv[0]
    script = Path(sys.argv[0])
    # Python has put the working folder first, where for a script it puts the script's. runpy adds a folder itself.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = [str(script.resolve().parent)] if script.is_file() else []
    if script.is_file() and script.suffix in ("", ".py"):
        _run_source(script)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def _run_source(script: Path) -> None:
    """As Python does it. runpy would make `__file__` relative, or else `sys.argv[0]` absolute."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(script.absolute())
    exec(compile(script.read_bytes(), module.__file__, "exec"), vars(module))


if __name__ == "__main__":
    main()
