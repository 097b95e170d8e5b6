"""The `railsim` command."""

import sys

import typer

from railsim._base.errors import RailsimError
from railsim._base.files import protecting_inputs
from railsim.cli import (
    advise,
    collective,
    compare,
    cost,
    explain,
    failures,
    notebooks,
    plan,
    replay,
    reproduce,
    savings,
    serve,
    synthesize,
    tenants,
    wiring,
)

app = typer.Typer(
    help="Simulate a GPU cluster's network: its cost, its power and its speed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("map")(savings.map_savings)
for command in (
    compare.compare,
    cost.cost,
    collective.collective,
    plan.plan,
    serve.serve,
    replay.replay,
    failures.failures,
    tenants.tenants,
    advise.advise,
    explain.explain,
    wiring.wiring,
    synthesize.synthesize,
    reproduce.reproduce,
    notebooks.notebooks,
):
    app.command()(protecting_inputs()(command))


def main() -> None:
    """Runs the command line. Bad input ends with one line on standard error, and exit code 2."""
    try:
        app()
    except RailsimError as error:
        typer.echo(f"railsim: {error}", err=True)
        sys.exit(2)
