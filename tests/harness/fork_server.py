"""Imports torch once, then runs each program that it is sent in a fork of itself.

A program is a line of JSON: a file, the function in it to call (or null), and a working folder.
The arguments name more to import beforehand, as in `transformers:Trainer`.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import pkgutil
import runpy
import sys

from harness import devices

# What every optimizer imports, and what test files do.
_ALWAYS = (*devices.PRELOAD, "torch._dynamo", "harness.expect", "harness.models", "harness.ranks")


def run(path, function, folder):
    os.chdir(folder)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.modules["torch"].manual_seed(0)
    # The rules' tests name no device, so that they can run on any.
    if not devices.IS_HOST and "/analyzers/rules/" in path:
        devices.make_default()
    names = runpy.run_path(path, run_name="__main__" if function is None else "program")
    if function is not None:
        getattr(names[function], "program", names[function])()


def main():
    with contextlib.redirect_stdout(sys.stderr):  # some libraries greet, and stdout is for answers
        for name in (*_ALWAYS, *sys.argv[1:]):
            pkgutil.resolve_name(name)
    sys.modules["torch"].set_num_threads(1)
    # Otherwise each fork's first collection would touch, and so copy, all of these libraries.
    gc.freeze()
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
        child.start()
        child.join()
        print(child.exitcode, flush=True)


if __name__ == "__main__":
    main()
