"""What a config alone says about serving a model with our back ends."""

from dataclasses import replace
from typing import NamedTuple

from moe.formats.registry import FORMATS
from moe.formats.weight import QuantizedWeight
from moe.hf.config.activation import read_activation
from moe.hf.config.fields import Fields
from moe.hf.source import load_config
from moe.integrations.serving import A8
from moe.integrations.serving.backends import source_of
from moe.tables.server_names import SERVERS, VLLM, Server
from moe.tiles.gpu import INTERPRETER
from tuner.config.job import Job, split_shape
from tuner.errors import TunerError
from tuner.targets.server.backends import as_served, served_shapes

_LEAST_CAPABILITY = 80


class Deployment(NamedTuple):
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


def plan_deployment(job: Job) -> Deployment:
    server = _server(job)
    if server is VLLM and job.tp > 1 and job.ep > 1:
        ranks = job.tp * job.ep
        raise TunerError(f"vLLM never splits experts both ways: use tp={ranks} or ep={ranks}")
    layers, cautions = _read_config(job.hf_model) if job.hf_model else (None, ())
    experts = job.quantization.experts
    if declined := (experts and experts.declined) or _gpu_refusal(job):
        return Deployment(server, job, {}, declined, layers)
    job = _as_stored(job)
    _check_split(server, job)
    try:
        shapes = served_shapes(as_served(server, job.shape))
    except ValueError as error:
        raise TunerError(str(error)) from None
    backends = {name: replace(job, shape=shape) for name, shape in shapes.items()}
    return Deployment(server, job, backends, None, layers, cautions)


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


def _read_config(source: str) -> tuple[int | None, tuple[str, ...]]:
    """The number of MoE layers, and what the config leaves open."""
    fields = Fields(load_config(source), None)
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


def _gpu_refusal(job: Job) -> str | None:
    if job.gpu == INTERPRETER or job.gpu.is_amd or job.gpu.capability >= _LEAST_CAPABILITY:
        return None
    return f"the kernels need sm_{_LEAST_CAPABILITY} or later, and the GPU is {job.gpu.arch}"


def _as_stored(job: Job) -> Job:
    """`dtype=` may name a packed format, which stands for the checkpoint that it is made from."""
    found, (backend, stored) = job.quantization, source_of(job.format)
    own = found.served and source_of(found.served)[1]
    if found.experts and stored != own:
        raise TunerError(
            f"dtype={job.format}, but the checkpoint's experts are in {own}, and mode=check takes "
            "them as they are: drop dtype="
        )
    format = str(found.served) if stored == own else job.format if backend == A8 else stored
    if format == job.format:
        return job
    shape = split_shape(job.layer, format, job.tp, job.ep, found.block(format))
    return replace(job, shape=replace(shape, num_experts=job.shape.num_experts))


def _check_split(server: Server, job: Job) -> None:
    """Both servers' compressed-tensors loaders refuse a shard that ends inside a scale block."""
    stored, size = source_of(job.format)[1], job.shape.intermediate_size
    block = job.quantization.block(job.format) or FORMATS[stored].block or (0, 0)
    whole = job.tp == 1 or not block[1] or size % block[1] == 0 or stored.startswith("mx")
    if job.quantization.method == "compressed-tensors" and not whole:
        raise TunerError(
            f"tp={job.tp} leaves each GPU an intermediate size of {size}, which cuts the "
            f"checkpoint's scale groups of {block[1]}. {server.title} cannot load that with any "
            f"back end: use a smaller tp, or ep={job.tp * job.ep}"
        )
