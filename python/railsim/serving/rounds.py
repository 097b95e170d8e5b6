"""One step of decoding as a workload, for a job that repeats it among other jobs."""

from railsim._base.columns import Ints, ints
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.request import Call
from railsim.collectives.tuner import shapes
from railsim.fabric import Cluster
from railsim.llm.deployment import Deployment
from railsim.llm.model import Model
from railsim.schedules.goals import SEND
from railsim.serving.capacity import FullWorkers
from railsim.serving.pools import inferences_of
from railsim.serving.steps import Pool, StatedRates, Traffic
from railsim.serving.traffic import layer_calls
from railsim.serving.transfers import cache_sends
from railsim.training.experts import routing_of
from railsim.workloads.loops import Repeated, in_phases
from railsim.workloads.ops import COMPUTE, Ops

# A worker decodes up to so many requests at once, as in DeepEP's benchmark of its latency mode.
_BATCH = 128
# From a day of DeepSeek's serving (deepseek-ai/open-infra-index): the mean tokens in a KV cache
# while decoding, and 608 billion tokens read for 168 billion written.
_CONTEXT, _READ_A_WRITTEN = 4989, 608 / 168
_ANSWER = round(_CONTEXT / (_READ_A_WRITTEN + 0.5))
_PROMPT = round(_ANSWER * _READ_A_WRITTEN)


def decoding_round(cluster: Cluster, model: Model, pool: Deployment, gpus: Ints) -> Ops:
    """A token for every request of a full batch, with rank r on `gpus[r]`.

    The first ranks are the `pool`. Any others send it KV caches, as fast as requests leave.
    """
    routing = routing_of(model, skew=0.0, limit=None, seed=0)
    inference = inferences_of(cluster, model, pool, routing)[0]
    layout, decoding = inference.pool, inference.pool.n_gpus
    without_traffic = Pool(inference, Traffic.none(), StatedRates(), prefills=False, decodes=True)
    workers = FullWorkers(without_traffic, ints([_PROMPT]), ints([_ANSWER]))
    batch = min(workers.largest_batch, _BATCH)
    compute = Repeated(Call(COMPUTE, gpus[None]), float(workers.decoding_step(batch)[0]))
    replicas = gpus[:decoding].reshape(-1, layout.tp)
    firsts, shape = shapes(cluster.fabric, replicas)
    chains = []
    for number, first in enumerate(firsts):
        chain, alike = [compute], replicas[shape == number]
        for call in layer_calls(inference, cluster, replicas[first], has_prompts=False):
            made = call.on(alike, call.algorithms[-1])
            chain.append(Repeated(made, call.size * batch * layout.workers, call.layers))
        chains.append(chain)
    if len(gpus) > decoding:
        pairs = cache_sends(cluster, gpus[decoding:], gpus[:decoding])
        received = decoding * batch / _ANSWER * float(inference.footprint.cache(_PROMPT))
        chains.append([Repeated(Call(Operation(SEND), pairs), received / len(pairs))])
    return in_phases(model.name, [chains]).on_ranks(gpus)
