"""The commands. Nothing here imports torch before a command needs it."""

import sys

import typer

from jumar.cli.docker import docker
from jumar.cli.doctor import doctor
from jumar.cli.export import export
from jumar.cli.failures import report
from jumar.cli.rollout import rollout
from jumar.cli.score import score
from jumar.cli.train import train
from jumar.runs.log import show_log

app = typer.Typer(
    help="Train and post-train models on Ascend NPUs, CUDA and CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train)
app.command()(rollout)
app.command()(score)
app.command()(export)
app.command()(doctor)
app.add_typer(docker, name="docker")


def main() -> None:
    show_log()
    try:
        app(prog_name="jumar")
    except Exception as error:
        sys.exit(report(error))
