"""The commands. Nothing here imports torch before a command needs it."""

import sys

import typer

from jumar.cli.docker import docker
from jumar.cli.doctor import doctor
from jumar.errors import JumarError

app = typer.Typer(
    help="Train and post-train models on Ascend NPUs, CUDA and CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(doctor)
app.add_typer(docker, name="docker")


@app.callback()
def _commands() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="jumar")
    except JumarError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
