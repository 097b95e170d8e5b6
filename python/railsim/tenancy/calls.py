"""`tenants`."""

from railsim._base.checks import finite_number, one_of
from railsim._base.choices import DeepEpVersion, JobPlacement, RoutingName
from railsim.fabric import Cluster, check_cluster
from railsim.pricing import PricesLike, load_prices
from railsim.tenancy.jobs import Jobs, JobsLike, check_jobs
from railsim.tenancy.placement import PLACEMENTS, FreeGpus
from railsim.tenancy.reference import Reference, ReferenceLike
from railsim.tenancy.result import Tenancy
from railsim.tenancy.scheduler import Scheduler
from railsim.tenancy.sites import Sites
from railsim.workloads import Settings
from railsim.workloads.sharing import SharedLinks

RETIME = 0.05


def tenants(
    cluster: Cluster,
    jobs: JobsLike,
    *,
    reference: ReferenceLike = None,
    placement: JobPlacement = "packed",
    seed: int = 0,
    routing: RoutingName | None = None,
    retime: float = RETIME,
    prices: PricesLike = None,
    deepep: DeepEpVersion = "v2",
) -> Tenancy:
    """Queues jobs, places each where its traffic has routes, and times them together.

    Args:
        jobs: a table as from `job_mix`, a list of its rows, a CSV file, or the output of Slurm's
            `sacct --parsable2`. A `duration` is that of the job alone and packed on the
            `reference`. A row may bring a `model`, a `plan` for it, or a `workload` to repeat.
        reference: a cluster, or a domain to put on a network that does not block. By default it is
            the catalogue's entry for the cluster's domain. Give the same one to all the clusters
            that you compare.
        placement: "packed" under the fewest switches and on the same rails, "first_fit" on the
            lowest free GPUs, or on "random" hosts.
        retime: the jobs are timed together again once this share of the busy GPUs has changed
            hands on crowded links. With 0 that is at every such start and end.
        prices: of the network, as in `cost`.
        deepep: the kernels that serving jobs decode with. Today's "v2" keep to the rails, and "v1"
            send straight to each expert, across rails.
    """
    cluster, settings = check_cluster(cluster), Settings.checked(routing, seed)
    placement, retime = (
        one_of("placement", placement, PLACEMENTS),
        finite_number("retime", retime, most=1),
    )
    priced, checked = load_prices(prices), check_jobs(jobs, cluster.n_gpus).with_deepep(deepep)
    sites = Sites(cluster, settings, Reference.of(reference, cluster))
    return played(cluster, checked, sites, placement, settings.seed, retime, priced)


def played(
    cluster: Cluster,
    jobs: Jobs,
    sites: Sites,
    placement: JobPlacement,
    seed: int,
    retime: float = RETIME,
    prices: PricesLike = None,
) -> Tenancy:
    """`tenants`, for checked arguments. Runs that share `sites` share the timing of lone jobs."""
    free = FreeGpus(cluster, placement, seed)
    history = Scheduler(jobs, sites, free, SharedLinks(cluster), retime).run()
    return Tenancy(cluster, sites.reference.cluster, jobs, history, prices)
