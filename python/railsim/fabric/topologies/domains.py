"""The GPUs, NICs and inside links of the domains, which are the same under any network."""

from typing import Any

import numpy as np

from railsim._base.checks import whole_number
from railsim._base.columns import Ints, ints
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError
from railsim.hardware.catalogue import MAX_GPUS, Domain


def whole_domains(name: str, gpus: object, domain: Domain) -> int:
    """Checks for a number of GPUs that fills whole domains."""
    count = whole_number(name, gpus, most=MAX_GPUS)
    if count % domain.size:
        below = count - count % domain.size
        nearest = " or ".join(str(fit) for fit in (below, below + domain.size) if fit)
        raise InputError(
            f"{name}={count} does not fill whole {domain.name} domains of {domain.size} GPUs. "
            f"Use {nearest}."
        )
    return count


def gpu_columns(domain: Domain, gpus: int, rails: int | None = None) -> dict[str, Any]:
    """Returns the per-GPU columns of a `Fabric`, except `pxn`."""
    domain_of, place = np.divmod(np.arange(gpus), domain.size)
    return {
        "domain_of": domain_of,
        "host_of": domain_of * ceil_div(domain.size, domain.host_size) + place // domain.host_size,
        "partition_of": np.zeros(gpus, np.int64),
        "gateway": gateways(domain, gpus, domain.nics),
        "gpu_speed": np.ones(gpus),
        "rails": np.full(gpus, rails or domain.size),
    }


def gateways(domain: Domain, gpus: int, nics: int) -> Ints:
    """Returns the GPU whose NIC each GPU uses, if `nics` evenly spaced NICs of a domain serve."""
    usable = nic_owners(domain)[ceil_div(np.arange(nics) * domain.nics, nics)]
    return nearest_nics(usable, domain.size, gpus)


def nearest_nics(owners: Ints, size: int, gpus: int) -> Ints:
    """Returns the GPU whose NIC each GPU uses. `owners` lists the places in a domain with a NIC.

    A GPU uses the nearest NIC at or before its place, or the domain's first NIC if there is none.
    """
    place = np.arange(gpus) % size
    before = np.maximum(np.searchsorted(owners, place, side="right") - 1, 0)
    return ints(np.arange(gpus) - place + owners[before])


def nic_owners(domain: Domain) -> Ints:
    """Returns the place in the domain of each NIC, which is the first GPU that shares it."""
    return ceil_div(np.arange(domain.nics) * domain.size, domain.nics)


def domain_cables(domain: Domain, gpus: int, first_switch: int) -> tuple[Ints, Ints]:
    """Returns the two ends of each cable inside the domains, to a switch or across a mesh."""
    if not domain.meshed:
        return np.arange(gpus), first_switch + np.arange(gpus) // domain.size
    low, high = np.triu_indices(domain.size, k=1)
    base = np.arange(0, gpus, domain.size)[:, None]
    return (base + low).ravel(), (base + high).ravel()


def domain_link_bandwidth(domain: Domain) -> float:
    """Returns the bandwidth of one link. A mesh splits a GPU's bandwidth among its peers."""
    return domain.hb_bandwidth / (max(domain.size - 1, 1) if domain.meshed else 1)


def count_domain_links(domain: Domain, gpus: int) -> int:
    """Returns an upper bound on the number of directed links inside the domains."""
    return gpus * (domain.size if domain.meshed else 2)
