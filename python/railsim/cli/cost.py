"""`railsim cost`: prints the bill of a network."""

from railsim import pricing
from railsim._base.notes import EvidenceNote
from railsim._base.units import format_dollars, format_watts
from railsim.cli import options
from railsim.cli.clusters import ClusterOptions, with_cluster_options
from railsim.cli.output import ColumnFormats, Printer, summary_lines

_FORMATS: ColumnFormats = {
    "unit_dollars": format_dollars,
    "unit_watts": format_watts,
    "dollars": format_dollars,
    "watts": format_watts,
}
_PRINTED_COLUMNS = ("where", "item", "count", *_FORMATS)


@with_cluster_options
def cost(
    cluster_options: ClusterOptions,
    prices: options.PricesOption = None,
    cables: options.CablesOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """List what the parts of a network cost, and the power that they draw.

    The network is rail-only unless --network or --cluster names another.
    """
    printer = Printer(as_json, as_csv)
    # Failed parts were paid for, so the seed that draws them cannot change the bill.
    bill = pricing.cost(cluster_options.cluster(seed=0), prices=prices)
    written = [bill.cables_to_csv(cables)] if cables else []
    printer.text(*summary_lines(bill))
    table = bill.table if printer.is_for_programs else bill.table.select(_PRINTED_COLUMNS)
    printer.table(table, formats=_FORMATS)
    # The bill's notes already describe each price that is assumed.
    sources = (
        EvidenceNote(f"Prices: {source}.")
        for source in bill.table["source"]
        if not any(source in note for note in bill.notes)
    )
    printer.notes(bill.notes, sources, written=written)
