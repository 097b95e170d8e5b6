"""The tables of the collective library have exactly the names that the string options accept."""

from typing import get_args

from railsim._base.choices import AlgorithmName, ExchangeMode, TransportName
from railsim.collectives.algorithms import ALGORITHMS
from railsim.collectives.backends import BACKENDS
from railsim.collectives.deepep import ALGORITHM_OF_MODE


def test_every_algorithm_name_except_auto_is_in_the_table():
    assert {"auto", *ALGORITHMS} == set(get_args(AlgorithmName))


def test_every_transport_is_a_backend():
    assert set(BACKENDS) == set(get_args(TransportName))


def test_every_exchange_mode_has_a_deepep_kernel():
    assert set(ALGORITHM_OF_MODE) == set(get_args(ExchangeMode))
