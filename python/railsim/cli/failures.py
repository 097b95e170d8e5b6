"""`railsim failures`: what one failed part does, and the goodput of a long run."""

from typing import Annotated

import polars as pl

from railsim._base.choices import SparePolicy
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import Printer
from railsim.reliability import blast_radius, goodput
from railsim.training.search.ranking import best_step

_LONG_RUN = "Long run, with --model"
_FORMATS = dict.fromkeys(["all_reduce", "all_to_all", "step"], "×{:.3f}".format)


@with_cluster_options
def failures(
    cluster_options: ClusterOptions,
    model: Annotated[
        str | None, options.variant(options.ModelOption, "It adds a training step and goodput.")
    ] = None,
    global_batch: options.GlobalBatchOption = 4096,
    seq_len: options.SeqLenOption = None,
    size: options.SizeOption = "1GiB",
    policy: Annotated[
        SparePolicy, options.choice("How a job goes on after it loses a GPU.", SparePolicy)
    ] = "spare_domain",
    recover: Annotated[
        bool, options.option("Whether the software rebalances traffic around a fault.")
    ] = True,
    days: Annotated[float, options.variant(options.DaysOption, panel=_LONG_RUN)] = 30,
    trials: Annotated[int, options.option("The number of runs to average.", panel=_LONG_RUN)] = 200,
    spares: Annotated[
        int | None,
        options.option("The number of spare domains. By default it is unlimited.", panel=_LONG_RUN),
    ] = None,
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Show what the loss of each kind of part does, and the goodput of a long run."""
    printer = Printer(as_json, as_csv)
    clusters = cluster_options.clusters(seed)
    trained_model = None if model is None else options.model_from(model, seq_len)
    tables = []
    goodput_lines = []
    notes = [note for cluster in clusters for note in cluster.notes]
    for cluster in clusters:
        plan = None
        if trained_model:
            plan = best_step(cluster, trained_model, global_batch=global_batch).plan
        table = blast_radius(
            cluster, trained_model, plan, size=size, policy=policy, recover=recover
        )
        if trained_model and plan:
            runs = goodput(
                cluster,
                trained_model,
                plan,
                days=days,
                trials=trials,
                seed=seed,
                policy=policy,
                spares=spares,
                recover=recover,
            )
            means = runs.mean().row(0, named=True)
            if printer.is_for_programs:
                table = table.with_columns(goodput=means["goodput"])
            goodput_lines.append(
                f"{cluster.name}: goodput {means['goodput']:.1%} over {days:g} days, with "
                f"{means['stops']:,.0f} stops (the mean of {trials:,} trials)."
            )
        tables.append(table.select(pl.lit(cluster.name).alias("cluster"), pl.all()))
    printer.text(*goodput_lines)
    title = "If one part fails: the GPUs lost, and times as multiples of the healthy time"
    printer.table(pl.concat(tables), title=title, formats=_FORMATS)
    printer.notes(notes)
