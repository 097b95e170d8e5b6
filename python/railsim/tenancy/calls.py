"""The public function `tenants`."""

from railsim._base.checks import finite_number, one_of
from railsim._base.choices import DeepEpVersion, JobPlacement, RoutingName
from railsim.fabric import Cluster, check_cluster
from railsim.pricing import PricesLike, load_prices
from railsim.tenancy.jobs import CheckedJobs, JobsLike, check_jobs
from railsim.tenancy.placement import PLACEMENTS, FreeGpus
from railsim.tenancy.reference import Reference, ReferenceLike
from railsim.tenancy.result import Tenancy
from railsim.tenancy.scheduler import Scheduler
from railsim.tenancy.sites import SiteFinder
from railsim.workloads import Settings
from railsim.workloads.sharing import SharedLinks

_DEFAULT_RETIME = 0.05


def tenants(
    cluster: Cluster,
    jobs: JobsLike,
    *,
    reference: ReferenceLike = None,
    placement: JobPlacement = "packed",
    seed: int = 0,
    routing: RoutingName | None = None,
    retime: float = _DEFAULT_RETIME,
    prices: PricesLike = None,
    deepep: DeepEpVersion = "v2",
) -> Tenancy:
    """Queues jobs on a shared cluster, places them, and times how much they slow each other.

    Jobs start in order of arrival, with EASY backfilling. A job is placed only on GPUs between
    which its traffic has routes, and only the job's GPUs may relay for it, so `relay="domain"` acts
    as `relay="job"`. Each job repeats one round: a training step, a token of serving, or a workload
    that you give. No measurement of a shared cluster backs these times.

    Args:
        cluster: The cluster to share. Its faults last for the whole run. For a mixed cluster, pass
            one vendor's cluster at a time.
        jobs: Up to 2 million jobs, as a Polars table such as `job_mix` draws, a list of dicts, the
            path of a CSV file, or the path of the output of Slurm's `sacct --parsable2`. From a
            file, only the jobs that ran on GPUs to their end are played. The columns are:

            - `arrival`, `duration`: seconds, or times with a unit. A file may also have clock
              times and dates. The duration is the job's time alone and packed on the `reference`.
            - `gpus`: the number of GPUs. It may be left out if a plan or a workload gives it.
            - `kind`: "dense" or "moe" for training, or "serving". The default is "moe" if the
              job's model has experts, and "dense" otherwise.
            - `job`: an optional label.
            - `model`, `plan`: an optional `Model` or catalogue name, and an optional `Plan` for
              that model. In a file, a plan is text such as `tp8 dp4 global_batch=64`. Without
              them, railsim assumes a model and a plan that suit the job's kind and size.
            - `workload`: an optional `Workload` to repeat, of up to a million ops. The GPUs that
              it names become the job's GPUs, in order.

        reference: Where the jobs' durations hold. A domain or its name stands for a non-blocking
            rail-optimized network of such domains. The default is the catalogue's entry for the
            cluster's domain, with the catalogue's NICs. A renamed domain takes the first entry
            with the same GPU. For durations from Slurm, pass the cluster that they were measured
            on. Clusters can be compared only against the same reference.
        placement: How GPUs are picked for a job.

            - "packed" takes the fullest domain that has room, or else equal slices of the fewest
              domains, on the same rails and under the fewest switches. If those GPUs have no
              routes, the job waits.
            - "first_fit" takes the first of the emptiest hosts. If those have no routes, it takes
              the first domains that have free rails in common, or else waits.
            - "random" does the same as "first_fit", in random order.

        seed: The seed of "random" placement, and of the hash under "ecmp".
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        retime: How often the running jobs are timed together. That is done once jobs with this
            share of the busy GPUs have started or ended on contended links. With 0 it is done at
            every such start and end, which is slower.
        prices: The price list of the network, for `work_per_dollar`. It is "paper" (the default),
            "shop", or a dict or a TOML file as in `cost`.
        deepep: The release of DeepEP that serving jobs decode with. "v2" stays on the rails, and
            "v1" sends straight to each expert, across rails. They are the "deepep" and "deepep_v1"
            dispatches of `Deployment`.

    Returns:
        A `Tenancy`, with each job's start, finish and slowdown, and the cluster's efficiency.

    Raises:
        InputError: If a job is not valid, needs more GPUs than the cluster has, or cannot run on
            the reference. The message names the row.

    Example:
        The second job needs the whole cluster, so it waits. The third is short enough to pass it.

        >>> jobs = [
        ...     {"arrival": 0, "gpus": 8, "duration": 100},
        ...     {"arrival": 1, "gpus": 16, "duration": 100},
        ...     {"arrival": 2, "gpus": 8, "duration": 50},
        ... ]
        >>> shared = rs.tenants(rs.rail_optimized("dgx-h100", gpus=16), jobs)
        >>> shared.jobs.select("start", "finish").rows()
        [(0.0, 100.0), (100.0, 200.0), (2.0, 52.0)]
    """
    cluster = check_cluster(cluster)
    settings = Settings.checked(routing, seed)
    placement = one_of("placement", placement, PLACEMENTS)
    retime = finite_number("retime", retime, most=1)
    price_list = load_prices(prices)
    checked_jobs = check_jobs(jobs, cluster.n_gpus).with_deepep(deepep)
    sites = SiteFinder(cluster, settings, Reference.of(reference, cluster))
    return run_jobs(cluster, checked_jobs, sites, placement, settings.seed, retime, price_list)


def run_jobs(
    cluster: Cluster,
    jobs: CheckedJobs,
    sites: SiteFinder,
    placement: JobPlacement,
    seed: int,
    retime: float = _DEFAULT_RETIME,
    prices: PricesLike = None,
) -> Tenancy:
    """Does the work of `tenants` on checked arguments.

    Calls that share `sites` also share its cached times of jobs that run alone.
    """
    free = FreeGpus(cluster, placement, seed)
    history = Scheduler(jobs, sites, free, SharedLinks(cluster), retime).run()
    return Tenancy(cluster, sites.reference.cluster, jobs, history, prices)
