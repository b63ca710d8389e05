"""Runs Ray Train: `python -m benchmarks.ray_train_peer FOLDER MODEL WORKERS SEQ_LEN EVERY`.

It trains with DDP. WORKERS is a number, or MIN-MAX for an elastic run. It saves every EVERY steps,
or never if that is 0. With `torchft` in place of EVERY, each worker is a torchft replica: the
others go on when one dies, and Ray Train replaces only that one. It appends a line to
`metrics.jsonl` in FOLDER for each finished step.
"""

import json
import os
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer

ROWS = 16
SMALL = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
"""These are the sizes of `model=tiny`."""
TORCHFT = "torchft"
FAST_RESTARTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # The default is 2.
    "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S": "0",  # By default, a restart may wait 30 s for this.
    "RUST_LOG": "warn",  # Otherwise torchft logs dozens of lines in each step.
}
LIGHTHOUSE = {
    "bind": "127.0.0.1:0",
    "min_replicas": 1,
    "quorum_tick_ms": 10,
    # A quorum waits this long for a dead replica. The default is 5 s.
    "heartbeat_timeout_ms": 200,
    # It waits this long for a living one. With less than a step, late replicas displace each other.
    "join_timeout_ms": 10_000,
}
HEARTBEAT, TIMEOUT = timedelta(milliseconds=40), timedelta(seconds=10)


def command(
    folder: Path, model: Path, workers: int | str, seq_len: int, every: int | str
) -> list[str]:
    words = folder, model, workers, seq_len, every
    return [sys.executable, "-m", "benchmarks.ray_train_peer", *map(str, words)]


def why_not_torchft() -> str | None:
    if not find_spec("torchft"):
        return "torchft is not installed"
    if set(psutil.net_if_addrs()) != {"lo"}:
        return "torchft listens on every interface, so it runs only where loopback is the only one"
    return None


def _build(config: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    model = AutoModelForCausalLM.from_config(LlamaConfig.from_pretrained(config))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def _compute_gradients(replicas: Any, rank: int, workers: int, seq_len: int) -> None:
    import torch

    ids = torch.randint(SMALL["vocab_size"], (len(range(rank, ROWS, workers)), seq_len))
    replicas(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def _log(folder: Path, step: int, workers: int, started: float, ended: float) -> None:
    line = {"step": step, "time": ended, "step_seconds": ended - started, "gpus": workers}
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps(line | {"save_seconds": time.time() - ended}), file=file)


def train(folder: Path, config: str, seq_len: int, every: int) -> None:
    import torch

    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    (model, optimizer), step = _build(config), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            weights, moments, step = torch.load(Path(saved, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replicas = torch.nn.parallel.DistributedDataParallel(model)
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    while True:
        started = time.time()
        _compute_gradients(replicas, rank, workers, seq_len)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step, ended = step + 1, time.time()
        if every and step % every == 0:
            with tempfile.TemporaryDirectory() as staging_dir:
                state: Any = None
                if rank == 0:
                    torch.save(
                        (model.state_dict(), optimizer.state_dict(), step),
                        f"{staging_dir}/state.pt",
                    )
                    state = ray.train.Checkpoint.from_directory(staging_dir)
                ray.train.report({"step": step}, checkpoint=state)
        if rank == 0:
            _log(folder, step, workers, started, ended)


def _import_torchft(*submodule: str) -> Any:
    """Leaves out torchft's log exporter, which cannot be imported with OpenTelemetry 1.46."""
    exporter = sys.modules["torchft.otel"] = ModuleType("torchft.otel")
    vars(exporter)["setup_logger"] = lambda _name: None
    return import_module(".".join(["torchft", *submodule]))


def _torchft_backend(lighthouse: str) -> Any:
    """Ray Train would start the lighthouse as an actor on the head, which has no CPU for it."""
    from ray.train.v2.torch import torchft_config

    class Backend(torchft_config._TorchftBackend):  # type: ignore[misc]
        def _maybe_create_lighthouse_actor(self, _config: Any) -> str:
            return lighthouse

    class Config(torchft_config.TorchftConfig):  # type: ignore[misc]
        backend_cls = Backend

    return Config(LIGHTHOUSE, backend="gloo")


def train_with_torchft(folder: Path, config: str, seq_len: int) -> None:
    import torch

    torchft, transports = _import_torchft(), _import_torchft("checkpointing", "pg_transport")
    model, optimizer = _build(config)
    number, group = ray.train.get_context().get_world_rank(), torchft.ProcessGroupGloo(TIMEOUT)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        replica_id=f"replica_{number}",
        hostname="127.0.0.1",
        heartbeat_interval=HEARTBEAT,
        checkpoint_transport=transports.PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    # On gloo, torchft's DDP wrapper raises when a peer dies. So one buffer is all-reduced here.
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradients = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    (folder / f"pid-{number}").write_text(str(os.getpid()))
    rank, workers = number, ray.train.get_context().get_world_size()
    while True:
        started = time.time()
        manager.start_quorum()
        gradients.zero_()
        # The new quorum is found during the forward pass, so the last one divides the rows.
        _compute_gradients(model, rank or 0, workers, seq_len)
        manager.allreduce(gradients).wait()
        rank, workers = manager.participating_rank(), max(manager.num_participants(), 1)
        if manager.should_commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if rank == 0:
                _log(folder, manager.current_step(), workers, started, time.time())
        elif manager.errored():
            group.abort()  # This closes the sockets, and so frees the replicas that wait for it.


def main(folder: Path, config: str, workers: str, seq_len: int, every: str) -> None:
    least, _, most = workers.partition("-")
    os.environ.update(FAST_RESTARTS)
    if every == TORCHFT:
        if problem := why_not_torchft():
            sys.exit(problem)
        lighthouse = _import_torchft("coordination").LighthouseServer(**LIGHTHOUSE)
        loop = partial(train_with_torchft, folder, config, seq_len)
        backend = _torchft_backend(f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}")
    else:
        loop = partial(train, folder, config, seq_len, int(every))
        backend = TorchConfig(backend="gloo")
    ray.init(runtime_env={"env_vars": FAST_RESTARTS})
    TorchTrainer(
        lambda: loop(),
        torch_config=backend,
        scaling_config=ray.train.ScalingConfig(
            num_workers=(int(least), int(most)) if most else int(least)
        ),
        run_config=ray.train.RunConfig(
            storage_path=str(folder),
            failure_config=ray.train.FailureConfig(max_failures=-1, controller_failure_limit=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), sys.argv[5])
