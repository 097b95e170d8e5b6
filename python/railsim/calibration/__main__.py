"""Fits the catalogue's constants to the published runs, and prints their errors."""

import argparse
from dataclasses import asdict

import polars as pl

from railsim._base.files import write_atomically
from railsim.calibration import published_collectives as validation
from railsim.hardware.library import CONSTANTS_FILE, Library


def main() -> None:
    parser = argparse.ArgumentParser("python -m railsim.calibration", description=__doc__)
    parser.add_argument("--write", metavar="FILE", help=f"such as data/{CONSTANTS_FILE}")
    parser.add_argument("--leave-out", action="store_true", help="also refit without some runs")
    options = parser.parse_args()
    runs = validation.published_runs()
    libraries = validation.fit_catalogue(runs)
    constants = pl.DataFrame({"domain": name} | asdict(one) for name, one in libraries.items())
    constants = constants.with_columns(pl.col(pl.Float64).round_sig_figs(3))
    # The errors are those of the constants as they are written.
    libraries = {row.pop("domain"): Library(**row) for row in constants.to_dicts()}
    text = constants.write_csv()
    print(text)
    if options.write:
        write_atomically(options.write, text)
    tables = {"All runs": validation.predictions(runs, libraries)}
    if options.leave_out:
        inside = [one for one in runs if one.name.startswith("nvidia")]
        tables["Each operation left out"] = validation.left_out(inside, lambda one: one.run.op)
        tables["Each rank count left out"] = validation.left_out(inside, lambda one: one.run.ranks)
        tables["Each span left out"] = validation.left_out(
            runs, lambda one: min(one.domains - 1, 2)
        )
        across = {one.name for one in runs if one.domains > 1}
        tables["Each run across domains left out"] = validation.left_out(
            runs, lambda one: one.name in across and one.name
        )
    with pl.Config(float_precision=3, tbl_hide_column_data_types=True):
        for title, rows in tables.items():
            print(title, validation.errors(rows))


if __name__ == "__main__":
    main()
