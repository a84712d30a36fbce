"""Lists everything public in the installed tracerec, one fact on each line.

Each release's list is stored in `releases/`, and every later version must still contain it. This
script uses public entry points only, so that any version can run it:

    python tests/compatibility/surface.py > tests/compatibility/releases/VERSION.txt
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import sys
from pathlib import Path
from unittest import mock

import click
from tracerec.cli.main import main, tracerec

TRACES = Path(__file__).parent / "traces"
PACKAGES = ("tracerec.traces", "tracerec.replayer", "tracerec.analyzers")

# JSON objects whose keys are data, such as rule ids, and not part of the schema.
_MAPS = {"not_checked", "substituted", "adjusted", "probes_off", "versions", "fields"}

# Between them, these fill every part of each command's JSON.
_VARIED = (
    "v1.zst",
    "0.1.0-spike.zst",
    "0.1.0-ranks-overlap.zst",
    "0.1.0-clip-misplaced.zst",
    "0.1.0-scheduler-order.zst",
    "0.1.0-with-held.zst",
)


def python_api():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"api {path}"
            yield from (f"api {path} {fact}" for fact in _describe(value))


def _describe(value):
    if isinstance(value, enum.EnumMeta):
        yield from (f"member {member.name} = {member.value}" for member in value)
    elif isinstance(value, type) and issubclass(value, BaseException):
        yield from (f"base {base.__name__}" for base in value.__mro__[1:-2])
    elif inspect.isfunction(value) or dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_keyword = parameter.kind is parameter.KEYWORD_ONLY
            place = "keyword" if is_keyword else position
            need = "required" if parameter.default is parameter.empty else "optional"
            yield f"argument {place} {parameter.name} {need}"
    if isinstance(value, type) and value.__name__ != "Trace":  # its attributes are private
        properties = (name for name, member in vars(value).items() if isinstance(member, property))
        yield from (f"property {name}" for name in properties)


def command_line():
    parent = click.Context(tracerec)
    for name in tracerec.list_commands(parent):
        for parameter in tracerec.get_command(parent, name).params:
            if isinstance(parameter, click.Argument):
                yield f"command {name} argument {parameter.make_metavar(parent)}"
                continue
            usage = "flag" if parameter.is_flag else "values" if parameter.multiple else "value"
            for flag in parameter.opts:
                yield f"command {name} {usage} {flag}"
                choices = getattr(parameter.type, "choices", ())
                yield from (f"command {name} choice {flag} {choice}" for choice in choices)


def stored_traces():
    """What the commands make of the traces that releases wrote."""
    for path in TRACES.glob("*.zst"):
        yield from _records(path)
        yield from _findings(path)
    paths = [TRACES / name for name in _VARIED]
    for path in paths:
        for command in (("info",), ("replay",), ("replay", "--step=1"), ("diff", paths[0])):
            yield from _json_keys(*command, path)
        yield from _json_keys("memory", "--batch-size=16", "--capacity=1GiB", path)
    yield from _json_keys("analyze", "--no-config", "--each", *paths[:2])
    yield from _json_keys("analyze", "--no-config", "--ignore=autograd", TRACES / "v1.zst")
    yield from _json_keys("replay", "--execute", TRACES / "v1.zst")


def _records(path):
    _, output = run("export", "--format=jsonl", path)
    records = [json.loads(line) for line in output.splitlines()]
    yield f"trace {path.name} holds {len(records)} records"
    for record in records:
        yield f"record {record['kind']}"
        yield from (f"record {record['kind']} {name}" for name in record["fields"])
        yield from (f"json export {key}" for key in _keys(record, ""))
        if record["kind"] == "ProbeOn":
            yield f"probe {record['fields']['probe']}"


def _findings(path):
    status, output = run("analyze", "--no-config", "--format=json", path)
    report = json.loads(output)
    yield f"trace {path.name} exits {status}, complete {report['complete']}"
    yield from (f"json analyze {key}" for key in _keys(report, ""))
    yield from (f"rule {rule}" for rules in report["checks"].values() for rule in rules)
    for finding in report["findings"]:
        place = "{file}:{line}".format_map(finding["location"])
        what = "{severity} {rule} step {step} ranks {ranks} {fingerprint}".format_map(finding)
        yield f"trace {path.name} at {place} has {what}"


def _json_keys(command, *arguments):
    _, output = run(command, "--format=json", *arguments)
    return (f"json {command} {key}" for key in _keys(json.loads(output or "{}"), ""))


def _keys(value, path):
    """Yield the path and type of everything in a JSON document that is not null."""
    if value is not None and path:
        is_number = type(value) in (int, float)
        yield f"{path} {'number' if is_number else type(value).__name__}"
    if isinstance(value, dict) and path.rpartition(".")[2] not in _MAPS:
        for key, member in value.items():
            yield from _keys(member, f"{path}.{key}")
    elif isinstance(value, list) and path.count("[]") < 4:  # a timeline nests to any depth
        for member in value:
            yield from _keys(member, f"{path}[]")


def run(*arguments):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with (
        mock.patch.object(sys, "argv", ["tracerec", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(io.TextIOWrapper(io.BytesIO())),
    ):
        try:
            main()
        except SystemExit as exit:
            return exit.code or 0, stdout.buffer.getvalue().decode()


def surface():
    return {*python_api(), *command_line(), *stored_traces()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
