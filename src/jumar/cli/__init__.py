"""The commands. Nothing here imports torch before a command needs it."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from jumar.cli.docker import docker
from jumar.cli.failures import report
from jumar.runs.log import show_log

app = typer.Typer(
    help="Train and post-train models on Ascend NPUs, CUDA and CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in "init train rollout score plan verify compare report export convert doctor".split():  # noqa: SIM905
    if find_spec(f"jumar.cli.{name}"):
        module = import_module(f"jumar.cli.{name}")
        app.command(context_settings=getattr(module, "CONTEXT", None))(getattr(module, name))
app.add_typer(docker, name="docker")


def main() -> None:
    show_log()
    try:
        app(prog_name="jumar")
    except Exception as error:
        sys.exit(report(error))
