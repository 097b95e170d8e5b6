"""`railsim reproduce`: recomputes the claims of the three papers."""

from pathlib import Path
from typing import Annotated

from railsim._base.choices import PaperName
from railsim._base.errors import InputError
from railsim.cli import options
from railsim.cli.output import Printer
from railsim.papers.ledger.headlines import headlines
from railsim.papers.ledger.verdicts import ledger, recompute_papers


def reproduce(
    paper: Annotated[
        PaperName | None, options.choice("Recompute only this paper.", PaperName)
    ] = None,
    prices: options.PricesOption = None,
    report: Annotated[Path, options.variant(options.ReportOption)] = Path("railsim-report.html"),
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Recompute the claims of three papers, say what holds, and write a report with charts."""
    from railsim.reports.ledger import readable_claims, tally, write_ledger

    printer = Printer(as_json, as_csv)
    if not report.parent.is_dir():
        raise InputError(f"The folder of --report {report} does not exist. Make {report.parent}.")
    papers = recompute_papers(paper, prices)
    claims = ledger(papers)
    written = write_ledger(report, claims, papers)
    if printer.is_for_programs:
        printer.table(claims)
    else:
        for headline in headlines(papers):
            printer.text(headline.sentence, "")
        for name in papers:
            of_paper = claims.filter(paper=name)
            table = readable_claims(of_paper).select("claim", "published", "recomputed", "status")
            printer.table(table.with_columns(of_paper["known"]), title=f"Every claim of {name}")
    printer.text(tally(claims), f"Wrote {written}, which has the reasons.")
