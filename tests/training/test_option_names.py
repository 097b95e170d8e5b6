"""Each table of options has exactly the names that the option's type has."""

from typing import get_args

import pytest
from railsim._base import choices
from railsim._base.resources import data_table
from railsim.llm.dispatchers import dispatchers
from railsim.llm.footprint import STORED_BYTES
from railsim.llm.pipeline import SCHEDULES
from railsim.llm.plan import BYTES_PER_ELEMENT
from railsim.llm.software import software_of


@pytest.mark.parametrize(
    ("names", "option"),
    [
        (data_table("software.csv")["software"], choices.TrainingSoftware),
        (data_table("serving_engines.csv")["software"], choices.EngineName),
        (dispatchers(), choices.TrainingDispatch),
        (SCHEDULES, choices.PipelineScheduleName),
        (STORED_BYTES, choices.WeightPrecision),
    ],
)
def test_a_table_has_the_names_of_its_option(names, option):
    assert tuple(names) == get_args(option)


def test_every_training_format_has_a_size():
    formats = {*get_args(choices.TrainingPrecision), *get_args(choices.GradientPrecision)}
    assert set(BYTES_PER_ELEMENT) == formats


@pytest.mark.parametrize("name", get_args(choices.TrainingSoftware))
def test_a_stack_lists_only_features_that_a_plan_can_name(name):
    stack = software_of(name)
    assert set(stack.schedules) <= set(get_args(choices.PipelineScheduleName))
    assert set(stack.overlaps) <= set(get_args(choices.ParallelismKind))
    assert set(stack.dispatchers) <= set(get_args(choices.TrainingDispatch))
    assert set(stack.cuda_graphs) <= set(get_args(choices.CudaGraphScope))
