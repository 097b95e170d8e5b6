"""The part of a fabric that comes with its domains, whatever network joins them."""

from typing import Any

import numpy as np

from railsim._base.checks import whole_number
from railsim._base.columns import Ints, ints
from railsim._base.errors import InputError
from railsim.hardware.catalogue import MAX_GPUS, Domain


def whole_domains(name: str, gpus: object, domain: Domain) -> int:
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
    """The columns of a `Fabric` that say where each GPU stands."""
    domain_of, place = np.divmod(np.arange(gpus), domain.size)
    return {
        "domain_of": domain_of,
        "host_of": domain_of * -(-domain.size // domain.host_size) + place // domain.host_size,
        "partition_of": np.zeros(gpus, np.int64),
        "gateway": gateways(domain, gpus, domain.nics),
        "gpu_speed": np.ones(gpus),
        "rails": np.full(gpus, rails or domain.size),
    }


def gateways(domain: Domain, gpus: int, nics: int) -> Ints:
    """The GPU whose NIC each GPU uses, where `nics` of each domain's are there to use."""
    usable = nic_owners(domain)[-(-np.arange(nics) * domain.nics // nics)]
    return nearest_nics(usable, domain.size, gpus)


def nearest_nics(owners: Ints, size: int, gpus: int) -> Ints:
    """For each GPU, the last of its domain up to it that is at one of these places."""
    place = np.arange(gpus) % size
    before = np.maximum(np.searchsorted(owners, place, side="right") - 1, 0)
    return ints(np.arange(gpus) - place + owners[before])


def nic_owners(domain: Domain) -> Ints:
    """The rail of each NIC: the first of the GPUs that share it."""
    return -(-np.arange(domain.nics) * domain.size // domain.nics)


def domain_cables(domain: Domain, gpus: int, first_switch: int) -> tuple[Ints, Ints]:
    if not domain.meshed:
        return np.arange(gpus), first_switch + np.arange(gpus) // domain.size
    low, high = np.triu_indices(domain.size, k=1)
    base = np.arange(0, gpus, domain.size)[:, None]
    return (base + low).ravel(), (base + high).ravel()


def domain_link_bandwidth(domain: Domain) -> float:
    return domain.hb_bandwidth / (max(domain.size - 1, 1) if domain.meshed else 1)


def count_domain_links(domain: Domain, gpus: int) -> int:
    return gpus * (domain.size if domain.meshed else 2)
