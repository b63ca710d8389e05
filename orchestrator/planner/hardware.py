"""What the planner knows of a node, whether it is described, recognised or measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from orchestrator.config.catalogue import Catalogue, Gpu
from orchestrator.config.schema import ClusterConfig, NodeGroup
from orchestrator.planner.constants import FITTED
from strategies import UserError

GIB = 2**30
CUDA_RESERVE = 1.5 * GIB
"""For the context, NCCL's buffers and the workspaces of cuBLAS."""
FRAGMENTATION = 0.1
"""In the Ultra-Scale Playbook's sweep, every run past 70 of 80 GiB was several times slower."""
ESTIMATE_ERROR = 0.03
MOST_DESCRIBED_GPUS = 2**18
OBJECT_STORE_SHARE, OBJECT_STORE_CAP = 0.3, 200e9
"""By default Ray's object store gets this share of a host's memory, up to this many bytes."""
REACHED = {"tensor": 0.7, "fp32": 0.8, "memory": 0.85, "pcie": 0.8}
"""The share of each peak that a probe is taken to reach."""


class Speeds(NamedTuple):
    """For one GPU, in operations or bytes a second. Links count one direction."""

    tensor: float
    fp32: float
    memory: float
    pcie: float
    nvlink: float
    """As `pcie`, where there is none."""
    nvlink_gpus: float
    """How many neighbours NVLink joins."""
    network: float
    """This GPU's share of its node's."""

    @classmethod
    def of(cls, gpu: Gpu) -> "Speeds":
        return cls(
            tensor=gpu.tensor_tflops * 1e12,
            fp32=gpu.fp32_tflops * 1e12,
            memory=gpu.memory_gb_s * 1e9,
            pcie=gpu.pcie_gb_s * 1e9,
            nvlink=max(gpu.nvlink_gb_s / 2, gpu.pcie_gb_s) * 1e9,
            nvlink_gpus=(gpu.nvlink_gpus or inf) if gpu.nvlink_gb_s else 1,
            network=gpu.network_gbps * 1e9 / 8,
        )


VIRTUAL_SPEEDS = Speeds(4e10, 4e10, 5e10, 1e9, 1e9, 1, 5e8)
"""A rough figure for one CPU core, and for gloo."""


@dataclass(frozen=True)
class Node:
    id: str
    """Ray's. Several nodes may share a host."""
    host: str
    gpus: int
    """Those that are free for this run."""
    virtual: bool = True
    gpu_memory: float = inf
    """The bytes that tensors may take on each."""
    bf16: bool = True
    gpu: str = "virtual GPU"
    speeds: Speeds = VIRTUAL_SPEEDS
    host_memory: float = inf
    object_store: float = inf
    measured: tuple[str, ...] = ()
    """Those of the speeds that were."""
    known: bool = True
    """False for a GPU that is in no catalogue. Until it is measured, its speeds are a guess."""

    def __str__(self) -> str:
        return f"node {self.id[:8]} on {self.host}"

    @property
    def links(self) -> str:
        speeds = self.speeds
        nvlink = "NVLink in pairs" if speeds.nvlink_gpus == 2 else "NVLink"
        inside = "gloo" if self.virtual else nvlink if speeds.nvlink_gpus > 1 else "PCIe"
        figures = {
            "nvlink": f"{inside} at {speeds.nvlink / 1e9:,.3g} GB/s",
            "network": f"a network of {speeds.network * self.gpus * 8 / 1e9:,.4g} Gbit/s",
        }
        return ", ".join(f"{t} (measured)" if n in self.measured else t for n, t in figures.items())


def with_gpus(node: Node, gpu: Gpu, memory: float | None = None) -> Node:
    """`memory` is what the driver reports, where the GPU is really there."""
    room = max((memory or gpu.memory_gb * GIB) - CUDA_RESERVE, 1) * (1 - FRAGMENTATION)
    return replace(
        node, virtual=False, gpu_memory=room, bf16=gpu.bf16, gpu=gpu.name, speeds=Speeds.of(gpu)
    )


def detected(node: Node, product: str, memory: int, bf16: bool, config: ClusterConfig) -> Node:
    """A node with real GPUs, from what their driver says."""
    catalogue = Catalogue(config.catalogue)
    gpu = catalogue[config.gpu] if config.gpu else catalogue.recognise(product, memory)
    found = with_gpus(node, gpu or replace(catalogue["t4"], name=product), memory)
    return replace(found, bf16=bf16, known=bool(gpu))


def as_measured(node: Node, found: Mapping[str, float]) -> Node:
    """From what a probe reached, to the peaks that the speed model expects."""
    peaks: dict[str, float] = {}
    if node.virtual or not node.known:
        peaks |= {name: found[name] / share for name, share in REACHED.items() if name in found}
    if "network" in found:
        peaks["network"] = found["network"] / FITTED.link_share
    if "node" in found:
        whole, pair = (
            found.get(name, found["node"]) / FITTED.link_share for name in ("node", "pair")
        )
        if pair > peaks.get("pcie", node.speeds.pcie) and not node.virtual:
            peaks |= {"nvlink": pair, "nvlink_gpus": inf if whole > pair / 2 else 2}
        else:
            peaks |= dict.fromkeys(("nvlink", "pcie"), whole / FITTED.pcie_sharing)
            peaks["nvlink_gpus"] = 1
    return replace(node, speeds=node.speeds._replace(**peaks), measured=tuple(peaks))


def as_told(node: Node, config: ClusterConfig, installed: int | None = None) -> Node:
    """What the user says outranks the catalogue and what was measured.

    `installed` counts the node's GPUs, free or not, which all share its network.
    """
    told: dict[str, float] = {}
    if config.nvlink is False:
        told |= {"nvlink": node.speeds.pcie, "nvlink_gpus": 1}
    elif config.nvlink and node.speeds.nvlink_gpus == 1 and not node.virtual:
        raise UserError(
            f"cluster.nvlink=true, but {node.gpu} has no NVLink. Leave it out, or give the GPU "
            "nvlink_gb_s in a cluster.catalogue."
        )
    if config.network_gbps:
        told["network"] = config.network_gbps * 1e9 / 8 / (installed or node.gpus)
    cap = (config.gpu_memory_gib or inf) * GIB
    return replace(
        node,
        speeds=node.speeds._replace(**told),
        measured=tuple(name for name in node.measured if name not in told),
        gpu_memory=min(
            node.gpu_memory, cap * (1 - (ESTIMATE_ERROR if node.virtual else FRAGMENTATION))
        ),
        host_memory=config.host_memory_gib * GIB if config.host_memory_gib else node.host_memory,
    )


def described_nodes(config: ClusterConfig) -> list[Node]:
    """The cluster of `cluster.gpu` or `cluster.groups`. Empty without either."""
    groups = config.groups or ()
    if config.gpu:
        size = config.gpus_per_node or NodeGroup.gpus_per_node
        groups = (NodeGroup(config.gpu, config.nodes or 1, size),)
    if (total := sum(g.nodes * g.gpus_per_node for g in groups)) > MOST_DESCRIBED_GPUS:
        raise UserError(f"That is {total:,} GPUs, and the limit is {MOST_DESCRIBED_GPUS:,}.")
    catalogue = Catalogue(config.catalogue)
    nodes: list[Node] = []
    for group in groups:
        like = as_told(with_gpus(Node("", "", group.gpus_per_node), catalogue[group.gpu]), config)
        store = min(OBJECT_STORE_SHARE * like.host_memory, OBJECT_STORE_CAP)
        like = replace(like, object_store=store)
        nodes += [replace(like, id=str(len(nodes) + n)) for n in range(group.nodes)]
    return nodes
