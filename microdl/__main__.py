"""`python -m microdl script.py [args]`: run a PyTorch program with microdl standing in for `torch`."""

import os
import runpy
import sys
import types
import zipfile

import microdl

USAGE = """usage: python -m microdl (script.py | -m module | -c command) [args ...]

Run a program as `python` would, but with `import torch` giving microdl."""


def main(arguments: list[str]) -> None:
    """Run the program that the arguments name as `__main__`."""
    first = arguments[0] if arguments else "-"
    if first in ("-h", "--help"):
        return print(USAGE)
    if first.startswith("-") and (first not in ("-m", "-c") or len(arguments) < 2):
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    if not first.startswith("-") and not os.path.exists(first):
        print(f"microdl: cannot open {first!r}: there is no such file", file=sys.stderr)
        sys.exit(2)
    microdl.as_torch()

    # The program gets a `__main__` that outlives this call, since its threads and exit handlers may still need it.
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(program)["__builtins__"] = sys.modules["builtins"]
    if first == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        return runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]  # what `python -m` calls
    if first == "-c":
        sys.argv[:] = ["-c", *arguments[2:]]
        return exec(compile(arguments[1], "<string>", "exec", dont_inherit=True), vars(program))

    sys.argv[:], path = arguments, os.path.abspath(first)
    is_package = os.path.isdir(path) or zipfile.is_zipfile(path)
    if not sys.flags.safe_path:
        del sys.path[0]  # the working folder, which `-m` put there
    if is_package or not sys.flags.safe_path:
        sys.path.insert(0, path if is_package else os.path.dirname(os.path.realpath(path)))
    if is_package:
        return runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    program.__file__ = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(program))


if __name__ == "__main__":
    main(sys.argv[1:])
