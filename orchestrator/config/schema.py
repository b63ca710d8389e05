"""Every key, with its type, its limits, its default and its meaning."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from strategies.layout import Offload, Recompute, Schedule


class Limit(NamedTuple):
    """The numbers that a key accepts: `low <= value < below`."""

    text: str
    low: float
    below: float = float("inf")


Count = Annotated[int, Limit("a whole number of at least 1", 1)]
Natural = Annotated[int, Limit("a whole number of at least 0", 0, 2**63)]
Length = Annotated[int, Limit("a whole number of at least 2", 2)]
Positive = Annotated[float, Limit("a number above 0", 5e-324)]
NonNegative = Annotated[float, Limit("a number of at least 0", 0)]
Fraction = Annotated[float, Limit("a number from 0 to below 1", 0, 1)]
Auto = Literal["auto"]
Kind = Literal["dp", "pp", "tp", "cp", "ep", "shard"]


def key(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = key(None, "The shipped architecture that model=NAME chose")
    path: str | None = key(None, "A Hugging Face id or folder. It takes the place of model=NAME")
    architecture: dict[str, Any] | None = key(None, "The config.json fields that model=NAME sets")
    factory: str | None = key(None, "The import path of a function that makes a model of your own")
    tokenizer: str | None = key(None, "A Hugging Face id or folder. Default: the model's, or bytes")
    revision: str | None = key(None, "A branch, tag or commit of model.path on the Hub")
    trust_remote_code: bool = key(False, "Run the Python code that comes with the model")

    @property
    def title(self) -> str:
        return self.path or self.factory or self.name or "the model"


@dataclass(frozen=True)
class LoraConfig:
    rank: Natural = key(0, "Of the adapters. 0: train every weight")
    alpha: Positive | Auto = key("auto", "Adapters count alpha / rank times. auto: twice the rank")
    dropout: Fraction = key(0.0, "On an adapter's input")
    targets: str | tuple[str, ...] = key("all-linear", "Projections, as peft's target_modules")


@dataclass(frozen=True)
class DataConfig:
    path: str | tuple[str, ...] | None = key(
        None, "A file, folder, glob, URL or Hub id, or a list. Default: Python's documentation"
    )
    text_field: str = key("text", "The column that holds the text, or the conversation")
    seq_len: Length | Auto = key("auto", "Tokens in a sequence. auto: the model's, up to 1,024")
    pack: bool = key(True, "Fill sequences with several documents, kept apart in attention")
    cache_dir: str | None = key(None, "Where tokens are kept. Default: tokens/ in run.dir")
    weights: tuple[Positive, ...] | None = key(None, "Each path's share of the sequences")
    encoding: str | None = key(None, "Of text files. Default: UTF-8, or UTF-16 with its mark")
    eval_path: str | tuple[str, ...] | None = key(None, "Held-out data, named as data.path is")
    eval_fraction: Fraction | None = key(None, "Hold out this much of the end of each file")


@dataclass(frozen=True)
class TrainConfig:
    steps: Count | None = key(None, "How long, in optimizer steps")
    epochs: Positive | None = key(None, "How long, in passes over the data. Default: 1")
    global_batch: Count = key(16, "Sequences in an optimizer step, under every layout")
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = key(
        "auto", "Of the arithmetic. auto: bf16 where the GPUs have it, else fp16; fp32 on CPU"
    )
    seed: Natural = key(0, "Of the initial weights, the order of rows and dropout")
    max_minutes: Positive | None = key(None, "Save and stop after this long")
    eval_every_steps: Natural | Auto = key("auto", "And at the last. auto: a tenth of the run")
    loss: str | None = key(None, "The import path of a loss of your own")
    compile: bool | Auto = key(
        "auto", "Compile each layer. auto: on real GPUs, if the run is long enough to repay it"
    )
    kernels: Literal["auto", "reference"] = key(
        "auto", "reference turns every fast path off, and runs the plain code of torch"
    )
    profile_steps: Count | tuple[Count, ...] | None = key(
        None, "Steps to trace. Each rank's trace goes to profiles/ in run.dir"
    )

    @property
    def profiled_steps(self) -> tuple[int, ...]:
        steps = self.profile_steps
        return (steps,) if isinstance(steps, int) else steps or ()


@dataclass(frozen=True)
class OptimConfig:
    lr: NonNegative | Auto = key("auto", "AdamW's peak rate. auto: by the kind of run")
    betas: tuple[Fraction, Fraction] = key((0.9, 0.95), "AdamW's decay rates")
    eps: Positive = key(1e-8, "AdamW's epsilon")
    weight_decay: NonNegative = key(0.1, "Of parameters with two or more dimensions")
    clip: NonNegative | None = key(1.0, "The largest global L2 norm of the gradient. 0: no limit")
    schedule: Literal["constant", "linear", "cosine"] = key("cosine", "After the warm-up")
    warmup_steps: Natural = key(0, "Steps over which the rate rises to optim.lr")
    min_lr: NonNegative = key(0.0, "Where linear and cosine end")


@dataclass(frozen=True)
class StrategyConfig:
    name: str = key("auto", "The preset that strategy=NAME chose")
    uses: tuple[Kind, ...] | Auto = key("auto", "The kinds of parallelism that the preset asks for")
    dp: Count | Auto = key("auto", "Replicas")
    pp: Count | Auto = key("auto", "Pipeline ranks")
    tp: Count | Auto = key("auto", "Ranks that split each layer, inside one node")
    cp: Count | Auto = key("auto", "Ranks that split each sequence")
    ep: Count | Auto = key("auto", "Replicas that share the experts out. It divides dp")
    zero: Literal["auto", 0, 1, 2, 3] = key("auto", "The ZeRO stage")
    shard: Count | Auto = key("auto", "Replicas that share one copy of the state. Below dp: HSDP")
    micro_batch: Count | Auto = key("auto", "Sequences in one forward pass of a replica")
    sequence_parallel: bool | Auto = key("auto", "Split the sequence between TP's blocks too")
    pp_schedule: Schedule | Auto = key("auto", "The order of a pipeline's passes")
    recompute: Recompute | Auto = key("auto", "What the backward pass computes again")
    offload: Offload | Auto = key("auto", "Where master weights, gradients and moments are kept")
    offload_dir: str | None = key(None, "For disk offload; best a local disk. Default: run.dir")


@dataclass(frozen=True)
class NodeGroup:
    """Some like nodes of a mixed cluster."""

    gpu: str
    nodes: Count = 1
    gpus_per_node: Count = 8


@dataclass(frozen=True)
class ClusterConfig:
    address: str | None = key(None, "A Ray address. Default: RAY_ADDRESS, else an embedded cluster")
    nodes: Count | None = key(None, "Embedded, or planned for. Default: 1; 2 of virtual GPUs")
    gpus_per_node: Count | None = key(
        None, "Default: all, or 4 virtual; 8 in a plan for cluster.gpu"
    )
    gpu_memory_gib: Positive | None = key(None, "How much of each GPU may be used, virtual or not")
    device: Literal["auto", "cuda", "cpu"] = key("auto", "cpu makes every GPU a virtual one")
    gpu: str | None = key(None, "A name in the GPU catalogue. Default: what is detected")
    groups: tuple[NodeGroup, ...] | None = key(None, "A list of {gpu, nodes, gpus_per_node}")
    catalogue: str | None = key(None, "A YAML file of more GPUs")
    host_memory_gib: Positive | None = key(None, "Of each node. Default: Ray's figure")
    nvlink: bool | None = key(None, "Whether a node's GPUs have it. Default: measured, or as usual")
    network_gbps: Positive | None = key(None, "Out of each node. Default: measured, or as usual")
    dashboard: bool = key(False, "Start Ray's dashboard with the embedded cluster")


@dataclass(frozen=True)
class ElasticConfig:
    max_restarts: Natural = key(3, "Failures in a row, with no new step between, that are survived")
    wait_timeout_s: NonNegative | None = key(
        1800.0, "How long to wait for GPUs, S3 or disk space. null: for ever"
    )
    keep_pins: bool = key(False, "Keep the preset and the pins in mid-run, and wait for GPUs")
    min_gpus: Count | None = key(None, "With fewer, save and wait. Default: whatever fits")
    max_gpus: Count | None = key(None, "Use no more, and ask Ray's autoscaler for so many")
    hang_timeout_s: Positive = key(30.0, "Silence from a worker or a node that counts as a hang")


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Natural | None = key(None, "Save at every multiple of this step")
    every_minutes: NonNegative | None = key(10.0, "Save when the last save is this old")
    keep: Count = key(2, "How many checkpoints stay")
    dir: str | None = key(None, "A shared folder or s3:// URL. Default: checkpoints/ in run.dir")
    load: str | None = key(None, "A checkpoint or a run, whose weights a new run starts from")


@dataclass(frozen=True)
class AutotuneConfig:
    layouts: Count = key(3, "How many of the planner's best layouts autotune times")
    steps: Count = key(5, "The steps that it times of each, after one to warm up")


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = key(
        None, "A folder or s3:// URL; an earlier run's resumes. Default: in runs/"
    )


@dataclass(frozen=True)
class LogConfig:
    tensorboard: bool = key(False, "Write TensorBoard's files to tensorboard/ in run.dir")
    wandb: bool | str = key(False, "Log to Weights & Biases. A name chooses the project")


@dataclass(frozen=True)
class SubmitConfig:
    address: str | None = key(None, "The Jobs server's URL. Default: as ray job submit finds it")
    wait: bool = key(True, "Follow the job's log until it ends")
    env: dict[str, Any] | None = key(None, "The job's variables, as submit.env.NAME=value")
    pip: str | tuple[str, ...] | None = key(None, "Packages for the job. dependencies means ours")


@dataclass(frozen=True)
class Config:
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    strategy: StrategyConfig = StrategyConfig()
    cluster: ClusterConfig = ClusterConfig()
    elastic: ElasticConfig = ElasticConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()
    autotune: AutotuneConfig = AutotuneConfig()
    lora: LoraConfig = LoraConfig()
    log: LogConfig = LogConfig()
    submit: SubmitConfig = SubmitConfig()
