"""This module is the part of `train` that needs Ray: it connects, adopts, and trains."""

from functools import partial

from orchestrator.cluster.connect import address_of, connect
from orchestrator.cluster.launcher import DetachedLauncher
from orchestrator.cluster.nodes.discovery import NodeDiscovery
from orchestrator.cluster.nodes.monitor import NodeMonitor
from orchestrator.cluster.nodes.profiler import HardwareProfiler
from orchestrator.cluster.worker_pool import WorkerPool
from orchestrator.commands.setup.fingerprint import fingerprint
from orchestrator.common.format import pluralize
from orchestrator.common.garbage import only_new_objects_collected
from orchestrator.controller.clock import Clock
from orchestrator.controller.event_log import EventLog
from orchestrator.controller.from_folder import state_to_resume
from orchestrator.controller.loop import TrainController
from orchestrator.controller.ray_cluster import RayCluster
from orchestrator.controller.takeover import take_over
from orchestrator.planner.hardware import Node
from orchestrator.planner.shape import Workload


def train_on_cluster(
    controller: TrainController, work: Workload, embedded: list[Node], log: EventLog
) -> None:
    """Connects to the cluster, and runs the controller on it."""
    from orchestrator.commands.setup.train_spec import shared_paths

    spec, config = controller.spec, controller.spec.config
    log.folder.reclaim()  # Of two drivers that took a lease at the same moment, one ends here.
    say = partial(log.display.say, topic="Cluster")
    say(_describe_embedded(embedded) if embedded else f"attaching to {address_of(config.cluster)}")
    with (
        spec.checkpoint_dir.marker_file() as marker,
        connect(config.cluster, say, log.folder.path),
        DetachedLauncher(spec, log.folder, fingerprint(spec), is_embedded=bool(embedded)) as actors,
        only_new_objects_collected(),
    ):
        log.epoch, timeout_s = actors.epoch, config.elastic.hang_timeout_s
        actors.on_head_silent = controller.note_head_silent
        pool = WorkerPool(spec, actors)
        profiler = HardwareProfiler(pool, even_loopback=False)
        found = take_over(actors, pool, profiler, timeout_s, say)
        if not found.adoption:
            if controller.checkpoints.publish_drafts() or found.has_retired:
                controller.state, _ = state_to_resume(spec, log.folder, log.display, Clock().now())
            spec.checkpoint_dir.discard_staging_dirs()  # A killed driver may have left some.
        pool.files.lost_nodes = lambda: controller.state.health.lost_nodes.difference(pool.count())
        paths = [marker, *shared_paths(spec)]
        discovery = NodeDiscovery(config, paths, profiler.profile, pool.synced_dirs)
        with (
            pool.files.copying_to(log.folder, pool.count),
            NodeMonitor(discovery, pool.reserved_gpus, is_start=not found.adoption) as monitor,
        ):
            cluster = RayCluster(pool, monitor, profiler, timeout_s, found.request)
            if found.group:
                cluster.continue_with(found.group, found.failure)
            try:
                controller.run(cluster, work, found.adoption)
            finally:
                cluster.request_gpus(0)  # After a takeover this raises, and the drafts stay.
                controller.checkpoints.discard_attempt()
    log.uploads.finish()


def _describe_embedded(nodes: list[Node]) -> str:
    sizes = " and ".join(map(str, dict.fromkeys(node.gpus for node in nodes)))
    gpus = "GPU" if sizes == "1" else "GPUs"
    if nodes[0].virtual:
        gpus = f"virtual {gpus}, each a CPU process"
    return f"embedded: {pluralize(len(nodes), 'node')} of {sizes} {gpus}"
