"""The commands. Nothing here imports torch before a command needs it."""

import sys

import typer

from jumar.cli import (
    compare,
    convert,
    docker,
    doctor,
    export,
    failures,
    init,
    plan,
    report,
    rollout,
    score,
    train,
    verify,
)
from jumar.cli.recipes import CONTEXT
from jumar.runs.log import show_log

app = typer.Typer(
    help="Train and post-train models on Ascend NPUs, CUDA and CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(init.init)
for takes_a_recipe in (train.train, rollout.rollout, plan.plan, verify.verify, convert.convert):
    app.command(context_settings=CONTEXT)(takes_a_recipe)
for command in (score.score, compare.compare, report.report, export.export, doctor.doctor):
    app.command()(command)
app.add_typer(docker.docker, name="docker")


def main() -> None:
    show_log()
    try:
        app(prog_name="jumar")
    except Exception as error:
        sys.exit(failures.report(error))
