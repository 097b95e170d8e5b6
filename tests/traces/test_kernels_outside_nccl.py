"""DeepEP's kernels and other libraries', with sizes and without."""

import pytest
import railsim as rs
from profiler_traces import Profiler
from railsim.formats.traces.kernel_names import communication_of

CLUSTER = rs.rail_optimized("h800", gpus=64)
V1 = "void deep_ep::internode::"


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("void dpsk::ep::internode::cached_notify<false>(int, int)", "DeepEP notify"),
        ("void deep_ep::intranode::notify_dispatch<8>(int const*)", "DeepEP notify"),
        ("void deep_ep::legacy::internode_ll::combine<false, 7168>(void*)", "DeepEP combine"),
        ("void deep_ep::elastic::hybrid_dispatch_impl<true>(ncclDevComm)", "DeepEP dispatch"),
        ("_ZN7deep_ep9internode8dispatchILb0ELi8EEEvP4int4", "DeepEP dispatch"),
        (
            "void hybrid_ep::combine_kernel<8>(hybrid_ep::combine_kernel_param_t)",
            "HybridEP combine",
        ),
        ("void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)", "custom all_reduce"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<float>()", "custom all_reduce"),
        ("void userbuffers_fp16_sum_inplace_gpu_rr_rs_oop<8>(int)", "Userbuffers"),
        ("Memcpy PtoP (Device -> Device)", "GPU-to-GPU copy"),
        ("void rcclGenericKernel<1, false>(ncclDevComm*)", "NCCL"),
        ("_Z42ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_tP11ncclDevComm", "NCCL"),
        ("void dpsk::ep::cuda::get_dispatch_layout<256, 32, 8>(long const*)", "None"),
        ("void deep_ep::elastic::combine_reduce_epilogue_impl<true>()", "None"),
        ("void hybrid_ep::scan<256, 8>(bool const*)", "None"),
        ("triton_poi_fused_add_all_reduce_3", "None"),
        ("void flash::softmax<flash::Allreduce<4>>(deep_ep::Meta*)", "None"),
        ("void flash::flash_fwd_splitkv_combine_kernel<128>()", "None"),
    ],
)
def test_a_kernels_name_says_whether_it_communicates(kernel, kind):
    assert str(communication_of(kernel)) == kind


def test_deepep_with_no_sizes_is_listed_and_a_note_gives_its_share(shared):
    trace = rs.read_trace(shared / "data" / "user_files" / "deepep_silent_a.json")
    table = trace.communication(rs.simulate(CLUSTER, trace))
    assert table.select("kind", "count", "bytes").rows() == [
        ("DeepEP combine", 1, None),
        ("DeepEP dispatch", 1, None),
    ]
    assert [*table["recorded"], *table["exposed"]] == pytest.approx([9.9e-3] * 4)
    assert "DeepEP" in trace.notes[0] and "49.5% of the step" in trace.notes[0]


def test_a_collective_beside_deepep_is_not_hidden_by_it(tmp_path):
    profiler = Profiler(16)
    profiler.collective("allreduce", 10**7)
    profiler.compute(9000, name=f"{V1}dispatch<false, 2>()")
    trace = rs.read_trace(profiler.step().write(tmp_path, [0]))
    assert trace.communication(rs.simulate(CLUSTER, trace))["hidden"].to_list() == [0, 0]


def test_megatrons_shapes_give_deepep_the_time_of_the_same_exchange_alone(tmp_path):
    model, tokens, profiler = rs.model("mixtral-8x7b", experts=64), 4096, Profiler(32)
    profiler.groups["9"] = ("EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP", [*range(16)])
    shapes = [[tokens, model.hidden], [tokens, model.top_k], [tokens, model.top_k], []]
    with profiler.operator("FusedDispatch", shapes, ["c10::BFloat16", "long int", "float", ""]):
        profiler.compute(2000, name=f"{V1}notify_dispatch<false, 2>()")
        profiler.compute(7000, name=f"{V1}dispatch<false, 2>()")
    with profiler.operator("FusedCombine", [[7777, model.hidden]], ["c10::BFloat16"]):
        profiler.compute(8000, name=f"{V1}combine<false, 2>()")
    trace = rs.read_trace(profiler.step().write(tmp_path, [0]))
    [row] = trace.communication(rs.simulate(CLUSTER, trace)).to_dicts()
    alone = sum(
        rs.expert_exchange(
            CLUSTER, model, op, tokens=tokens, ranks=range(16), precision="bf16"
        ).time
        for op in ("dispatch", "combine")
    )
    assert (row["kind"], row["count"]) == ("all_to_all", 2)
    assert [row["recorded"], row["time"]] == pytest.approx([17e-3, alone])


@pytest.mark.parametrize(
    ("groups", "kind", "size"),
    [([range(8)], "all_reduce", 2e6), ([range(8), range(4)], "custom all_reduce", None)],
)
def test_a_custom_all_reduce_has_its_operators_size_if_its_group_is_beyond_doubt(
    tmp_path, groups, kind, size
):
    profiler = Profiler(8)
    profiler.groups = {str(name): ("undefined", [*ranks]) for name, ranks in enumerate(groups)}
    shapes, kinds = [[], [1000, 1000], [1000, 1000]], ["Scalar", "c10::Half", "c10::Half"]
    with profiler.operator("_C_custom_ar::all_reduce", shapes, kinds):
        profiler.compute(50, name="void vllm::cross_device_reduce_2stage<__half, 8>()")
    trace = rs.read_trace(profiler.step().write(tmp_path, [0]))
    table = trace.communication(rs.simulate(CLUSTER, trace))
    assert table.select("kind", "bytes").rows() == [(kind, size)]
