"""Fits the catalogue's constants for collectives to the published runs, and prints the errors."""

import argparse
from dataclasses import asdict

import polars as pl

from railsim._base.files import write_atomically
from railsim.calibration.published_collectives import (
    PublishedNcclRun,
    errors_by_span,
    fit_catalogue,
    left_out_predictions,
    predictions,
    published_runs,
)
from railsim.hardware.library import CONSTANTS_FILE, Library


def main() -> None:
    parser = argparse.ArgumentParser("python -m railsim.calibration", description=__doc__)
    parser.add_argument(
        "--write", metavar="FILE", help=f"write the constants, such as to data/{CONSTANTS_FILE}"
    )
    parser.add_argument(
        "--leave-out", action="store_true", help="also score fits that leave out groups of runs"
    )
    options = parser.parse_args()
    runs = published_runs()
    constants = pl.DataFrame(
        {"domain": name} | asdict(library) for name, library in fit_catalogue(runs).items()
    )
    constants = constants.with_columns(pl.col(pl.Float64).round_sig_figs(3))
    text = constants.write_csv()
    print(text)
    if options.write:
        write_atomically(options.write, text)
    # The errors are computed with the rounded constants, as they are written.
    libraries = {row.pop("domain"): Library(**row) for row in constants.to_dicts()}
    tables = {"All runs": predictions(runs, libraries)}
    if options.leave_out:
        tables |= _left_out_tables(runs)
    with pl.Config(float_precision=3, tbl_hide_column_data_types=True):
        for title, rows in tables.items():
            print(title, errors_by_span(rows))


def _left_out_tables(runs: list[PublishedNcclRun]) -> dict[str, pl.DataFrame]:
    """Returns the predictions for each way of leaving runs out of the fit, by its title."""
    inside = [published for published in runs if published.name.startswith("nvidia")]
    return {
        "Each operation left out": left_out_predictions(inside, lambda published: published.run.op),
        "Each rank count left out": left_out_predictions(
            inside, lambda published: published.run.ranks
        ),
        # One group has the runs on two domains, and another has the runs on more.
        "Each span left out": left_out_predictions(
            runs, lambda published: min(published.domains, 3) if published.domains > 1 else None
        ),
        "Each run across domains left out": left_out_predictions(
            runs, lambda published: published.name if published.domains > 1 else None
        ),
    }


if __name__ == "__main__":
    main()
