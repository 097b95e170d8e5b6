"""Laws of the advisor's search."""

import pytest
import railsim as rs
from hypothesis import given, settings
from hypothesis import strategies as st


@st.composite
def small_searches(draw):
    """Small switches give small clusters several tiers, and dear ones make the network matter."""
    gpus = draw(st.sampled_from([144, 200]))
    return {
        "model": draw(st.sampled_from(["llama3-8b", "gpt-22b", "mixtral-8x7b"])),
        "gpus": gpus,
        "global_batch": draw(st.sampled_from([gpus, 512])),
        "domains": draw(st.sampled_from(["dgx-h100", "mi300x", rs.domain("gb200-nvl72", size=16)])),
        "radixes": draw(st.sampled_from([8, 12])),
        "faults": draw(st.sampled_from([0, 0, 0.02])),
        "prices": draw(st.sampled_from([None, "shop", {"switch_dollars": 50}])),
        "gpu_dollars": draw(st.sampled_from([None, 5000])),
        "rails": [None],
    }


@pytest.mark.usefixtures("no_timed_scenarios")
@settings(max_examples=2)
@given(search=small_searches())
def test_pruning_never_loses_the_winner(search):
    pruned, whole = (rs.advise(**search, prune=prune) for prune in (True, False))
    assert whole.height > 24
    assert pruned["tokens_per_dollar"][0] == pytest.approx(whole["tokens_per_dollar"][0], rel=1e-6)
