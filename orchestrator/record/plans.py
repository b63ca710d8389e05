"""Plans and trials as text for a person. Each comes as the dictionary that `--json` prints."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from orchestrator.config.words import counted, duration, in_bytes, numbered, parameters, spans
from orchestrator.record.display import Display
from strategies import Layout

WIDTH = 92
MAP_LINES = 12
TIME_PARTS = {
    "arithmetic": "arithmetic",
    "layer_traffic": "traffic inside layers",
    "pipeline": "pipeline bubble and handovers",
    "replica_traffic": "traffic between replicas",
    "update": "update",
    "offload": "offload",
}


def show_plan(plan: dict[str, Any], display: Display) -> None:
    layout = Layout.from_dict(plan["layout"])
    kind = "virtual GPU" if plan["virtual"] else "GPU"
    title = f"{layout}\non {counted(layout.gpus, kind)}, micro-batch {layout.micro_batch}"
    display.say(_work(plan["work"]), "Work")
    display.say("\n".join(_cluster(plan)), "Cluster")
    display.say(title + ("" if plan["fits"] else ": it does not fit"), "Plan")
    display.say(_wrapped(plan["reason"]), "Why")
    display.say("\n".join(_map(plan, layout)), "Nodes")
    display.say(describe_kernels(plan["kernels"]), "Kernels")
    display.say("\n".join(_memory(plan)), "Memory")
    display.say("\n".join(_speed(plan)), "Speed")
    if others := plan["runners_up"]:
        rows = [
            [
                f"{other['step_seconds'] / plan['step_seconds'] - 1:+.1%}",
                _size(other["memory_gib"]["peak"]),
                f"{other['gpus']:,}",
                _name(other["layout"]),
            ]
            for other in others
        ]
        display.say("\n".join(_table([["time", "memory", "GPUs", "layout"], *rows])), "Next")
    display.say(_wrapped(" ".join(plan["overrides"])), "Pins")


def show_trials(trials: Sequence[dict[str, Any]], display: Display) -> None:
    rows = [
        [
            "failed" if trial["failure"] else duration(trial["step_seconds"]),
            duration(trial["predicted_seconds"]),
            "" if trial["failure"] else _size(trial["peak_memory_gib"]),
            _name(trial["layout"]),
        ]
        for trial in trials
    ]
    display.say("\n".join(_table([["measured", "predicted", "memory", "layout"], *rows])), "Steps")
    for trial in (trial for trial in trials if trial["failure"]):
        display.say(f"{_name(trial['layout'])}: {trial['failure']}", "Failed")
    display.say(" ".join(trials[0]["overrides"]), "Winner")


def describe_kernels(kernels: dict[str, Any]) -> str:
    parts = [
        f"{kernels['attention']} attention",
        f"{kernels['loss']} loss",
        *(["grouped experts"] if kernels["grouped_experts"] else []),
        "compiled layers" if kernels["compiled"] else "layers not compiled",
    ]
    return ", ".join(parts)


def _size(in_gib: float) -> str:
    return in_bytes(in_gib * 2**30)


def _name(fields: dict[str, Any]) -> str:
    return f"{Layout.from_dict(fields)}; micro-batch {fields['micro_batch']}"


def _wrapped(text: str) -> str:
    return "\n".join(
        textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in text.splitlines()
    )


def _table(rows: list[list[str]]) -> Iterator[str]:
    """The last column is text, and the others are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *figures, text in rows:
        yield "  ".join([*map(str.rjust, figures, widths), text]).rstrip()


def _work(work: dict[str, Any]) -> str:
    return (
        f"{parameters(work['parameters'])} in {counted(work['layers'], 'layer')}; a step is "
        f"{counted(work['global_batch'], 'sequence')} of {work['seq_len']:,} tokens"
    )


def _cluster(plan: dict[str, Any]) -> Iterator[str]:
    kinds = Counter((node["gpus"], node["gpu"], node["links"]) for node in plan["nodes"])
    for (gpus, gpu, links), count in kinds.items():
        yield f"{counted(count, 'node')} of {gpus} × {gpu}: {links}"


def _map(plan: dict[str, Any], layout: Layout) -> Iterator[str]:
    """A line for each run of nodes that hold the same layers."""

    def stages(node: dict[str, Any]) -> tuple[Any, ...]:
        pp_ranks = {layout.position(rank).pp for rank in node["ranks"]}
        return node["gpu"], node["gpus"], len(node["ranks"]), sorted(pp_ranks)

    lines = []
    for (gpu, gpus, used, pp_ranks), group in groupby(plan["nodes"], stages):
        nodes = list(group)
        names = [node["node"][:8] for node in nodes]
        where = spans(map(int, names)) if all(map(_is_index, names)) else ", ".join(names[:3])
        where += "" if all(map(_is_index, names)) or len(names) <= 3 else ", ..."
        replicas = {layout.position(rank).dp for node in nodes for rank in node["ranks"]}
        layers = [layer for pp in pp_ranks for layer in layout.layers_on(pp)]
        holds = f"{numbered('replica', replicas)}, {numbered('layer', layers)}" if used else "idle"
        lines.append([where, f"{used} of {gpus} × {gpu}", holds])
    if len(lines) > MAP_LINES + 1:
        lines[MAP_LINES - 1 : -1] = [["...", "", "--json lists every rank"]]
    return _table(lines)


def _is_index(name: str) -> bool:
    return name.isdigit() and len(name) < 8


def _memory(plan: dict[str, Any]) -> Iterator[str]:
    parts = dict(plan["memory_gib"])
    peak, room = parts.pop("peak"), plan["room_gib"]
    yield f"{_size(peak)} on the fullest GPU" + (
        f", which has room for {_size(room)}" if room else ""
    )
    yield from _table([[f"  {_size(size)}", name] for name, size in parts.items() if size])
    for name, what in (("host_memory_gib", "host memory"), ("disk_gib", "disk")):
        if plan[name]:
            yield f"{_size(plan[name])} of {what} on a node"
    if plan["snapshots_gib"]:
        yield f"{_size(plan['snapshots_gib'])} of a node's object store, for snapshots"
        yield f"{_size(plan['staging_gib'])} of a node's host memory, to stage them and checkpoints"
    else:
        yield _wrapped(plan["snapshots_problem"])


def _speed(plan: dict[str, Any]) -> Iterator[str]:
    step, rate = plan["step_seconds"], plan["tokens_per_second"]
    rough = "Roughly, and if each had a core: " if plan["virtual"] else ""
    yield f"{rough}{duration(step)} a step, {rate:,.0f} tokens/s"
    shares = {text: plan["seconds"][part] / step for part, text in TIME_PARTS.items()}
    yield from _table([[f"  {s:.0%}", text] for text, s in shares.items() if s >= 0.005])
    whole = (
        plan["steps"] and f"{counted(plan['steps'], 'step')} in {duration(plan['total_seconds'])}"
    )
    yield "; ".join(filter(None, [whole, f"a billion tokens in {duration(1e9 / rate)}"]))
