"""This actor withdraws a run's request to the autoscaler if no driver is left to do that."""

from functools import partial

from orchestrator.cluster.lease import LeaseTerms
from orchestrator.cluster.nodes.discovery import request_gpus
from orchestrator.cluster.run_actor import RunActor

ROLE = "request"


class GpuRequestActor(RunActor):
    """A run that waits for GPUs has no worker, so this is an actor of its own."""

    def __init__(self, terms: LeaseTerms) -> None:
        super().__init__(terms, at_exit=partial(request_gpus, 0))
