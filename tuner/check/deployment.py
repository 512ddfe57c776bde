"""What a config alone says about serving a model with our back ends."""

from dataclasses import replace
from typing import Any, NamedTuple

from moe.formats.weight import QuantizedWeight
from moe.hf.config.activation import read_activation
from moe.hf.config.fields import Fields
from moe.hf.source import load_config
from moe.integrations.serving import A8
from moe.integrations.serving.backends import source_of
from moe.tables.server_names import SERVERS, SGLANG, VLLM, Server, with_shared_expert
from tuner.check.refusals import model_refusal, split_refusal
from tuner.config.job import Job, split_shape
from tuner.errors import TunerError
from tuner.targets.server.backends import as_served, served_shapes
from tuner.targets.server.sglang_fusion import fuses_by_default


class ServingPlan(NamedTuple):
    server: Server
    job: Job  # in the format that the back end `moe` runs, before the server lays the shard out
    backends: dict[str, Job]  # what each back end runs, by its name; empty if they decline
    declined: str | None = None
    layers: int | None = None  # that have experts; None for a preset
    cautions: tuple[str, ...] = ()

    @property
    def zero_points(self) -> bool:
        experts = self.job.quantization.experts
        return bool(experts and experts.zero_points)


def plan_deployment(job: Job) -> ServingPlan:
    server = _server(job)
    if server is VLLM and job.tp > 1 and job.ep > 1:
        ranks = job.tp * job.ep
        raise TunerError(f"vLLM never splits experts both ways: use tp={ranks} or ep={ranks}")
    config = load_config(job.hf_model) if job.hf_model else {}
    layers, cautions = _read_config(config) if config else (None, ())
    if declined := model_refusal(server, job, config):
        return ServingPlan(server, job, {}, declined, layers)
    job = _as_stored(job)
    if declined := split_refusal(server, job):
        return ServingPlan(server, job, {}, declined, layers)
    if server is SGLANG and fuses_by_default(job):
        # The shape now holds the shared expert, so the Triton baseline must not add it again.
        options = replace(job.server, fused_shared_expert=False)
        job = replace(job, shape=with_shared_expert(job.shape), server=options)
        cautions += ("That counts the shared expert, which SGLang runs as one more routed expert.",)
    try:
        shapes = served_shapes(as_served(server, job.shape, job.quantization.method))
    except ValueError as error:
        raise TunerError(str(error)) from None
    backends = {name: replace(job, shape=shape) for name, shape in shapes.items()}
    return ServingPlan(server, job, backends, None, layers, cautions)


def weight_bytes(job: Job, zero_points: bool) -> int:
    """What one layer's routed experts take on one GPU, with their scales."""
    workload = job.workload("meta", zero_points)
    return sum(
        tensor.nbytes
        for weight in (workload.gate_up, workload.down)
        for tensor in (
            weight.tensors().values() if isinstance(weight, QuantizedWeight) else [weight]
        )
    )


def _server(job: Job) -> Server:
    """`target=` names the server, as does `serve.engine=`. With neither, it is vLLM."""
    if job.target != "moe" and job.target not in SERVERS:
        raise TunerError(f"target={job.target}: mode=check takes {' or '.join(SERVERS)}")
    return SERVERS.get(job.target) or SERVERS.get(job.serve.engine, VLLM)


def _read_config(config: dict[str, Any]) -> tuple[int | None, tuple[str, ...]]:
    """The number of MoE layers, and what the config leaves open."""
    fields = Fields(config, None)
    count = fields.schedule.count - (fields.values.get("num_nextn_predict_layers") or 0)
    layers = sum(fields.schedule.kind(layer) is not None for layer in range(count))
    try:
        read_activation(fields)
    except ValueError as error:
        caution = (
            f"The config's activation was not understood ({error}), so another stands in here. If "
            "the kernels lack it, the back end leaves the experts to the server and logs why."
        )
        return layers or None, (caution,)
    return layers or None, ()


def _as_stored(job: Job) -> Job:
    """`dtype=` may name a packed format, which stands for the checkpoint that it is made from."""
    found, (backend, stored) = job.quantization, source_of(job.format)
    own = found.served and source_of(found.served)[1]
    if found.experts and stored != own:
        raise TunerError(
            f"dtype={job.format}, but the checkpoint's experts are in {own}, and mode=check takes "
            "them as they are: drop dtype="
        )
    asked = backend == A8 and not found.experts  # For a preset, dtype= describes the checkpoint.
    format = job.format if asked else str(found.served) if stored == own else stored
    if format == job.format:
        return job
    shape = split_shape(job.layer, format, job.tp, job.ep, found.block(format))
    return replace(job, shape=replace(shape, num_experts=job.shape.num_experts))
