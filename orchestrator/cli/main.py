"""`python -m orchestrator`: arguments in, an exit status out."""

import argparse
import signal
import sys
from contextlib import nullcontext

from orchestrator import Config, RunFailed, UserError, load_config
from orchestrator.cli.commands import COMMANDS
from orchestrator.config import job
from orchestrator.config.compose import compose_config, options, sweep
from orchestrator.config.imports import without_unused_packages
from orchestrator.config.values import KEYS, show, to_yaml

NAMES = (*COMMANDS, "submit")
ABOUT = """\
Trains a Hugging Face language model on a Ray cluster.

  python -m orchestrator +strategy=dp_pp_tp_zero1              a demonstration
  python -m orchestrator model.path=ID data.path=FILE          your model, on your data
  python -m orchestrator run.dir=FOLDER                        resumes a run
  python -m orchestrator plan model=llama3_8b cluster.gpu=h100 the layout that it would choose
  python -m orchestrator autotune model.path=ID data.path=FILE times the best few layouts
  python -m orchestrator doctor cluster.address=HEAD:6379      checks GPUs, links and storage
  python -m orchestrator prepare model.path=ID data.path=FILE  only tokenises
  python -m orchestrator export run.dir=FOLDER                 a model from the last checkpoint
  python -m orchestrator report run.dir=FOLDER                 writes its report.html
  python -m orchestrator submit submit.address=URL ...         trains as a Ray job"""


def main(arguments: list[str]) -> int:
    """0: done. 2: the request is wrong. 1: a run or a check failed. 128 + N: signal N came."""
    args = _parser().parse_intermixed_args(arguments)
    named = bool(args.overrides) and args.overrides[0] in NAMES
    command, *overrides = args.overrides if named else ["train", *args.overrides]
    try:
        if args.json and command not in ("plan", "autotune", "doctor"):
            raise UserError("--json is for plan, autotune and doctor. A run writes metrics.jsonl.")
        if command == "submit" and not args.cfg:
            return _submit(overrides, args)
        runs = sweep(overrides) if args.multirun else [overrides]
        configs = _load_all(runs, args.config_dir, args.config_name)
        if command == "train" and (folder := job.run_folder()) and not configs[0].run.dir:
            runs = [[*run, f"run.dir={folder}"] for run in runs]
            configs = _load_all(runs, args.config_dir, args.config_name)
        if args.cfg:
            print("---\n".join(map(to_yaml, configs)), end="")
            return 0
        for number, config in enumerate(configs):
            if len(runs) > 1 and not args.json:
                print(f"Run {number + 1} of {len(runs)}: {' '.join(runs[number])}", flush=True)
            if status := _run(command, config, args.json):
                return status
    except (UserError, RunFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(command: str, config: Config, as_json: bool) -> int:
    model, train = config.model, config.train
    has_users_code = model.factory or model.trust_remote_code or train.loss
    with nullcontext() if has_users_code or train.precision == "fp8" else without_unused_packages():
        return COMMANDS[command](config, as_json)


def _submit(overrides: list[str], args: argparse.Namespace) -> int:
    if args.multirun:
        raise UserError("submit sends one run. Call it once for each, with submit.wait=false.")
    config = compose_config(overrides, args.config_dir, args.config_name, resuming=False)
    from orchestrator.control.submit import submit

    return submit(config, overrides, args.config_dir, args.config_name)


def _load_all(runs: list[list[str]], folder: str | None, name: str | None) -> list[Config]:
    """A mistake in any run of a sweep is found before the first one starts."""
    configs = [load_config(run, config_dir=folder, config_name=name) for run in runs]
    for key, paths in {
        "run.dir": [config.run.dir for config in configs],
        "checkpoint.dir": [config.checkpoint.dir for config in configs],
    }.items():
        for number, path in enumerate(paths):
            if path and paths.count(path) > 1:  # each run gets a numbered folder of its own
                runs[number].append(f"{key}={path}/{number}")
                configs[number] = load_config(runs[number], config_dir=folder, config_name=name)
    return configs


def _parser() -> argparse.ArgumentParser:
    keys = [
        f"  {f'{name}={show(key.default)}':<34}{key.metadata['meaning']}"
        for name, key in KEYS.items()
    ]
    presets = [f"  {group}=NAME   {', '.join(options(group))}" for group in ("strategy", "model")]
    parser = argparse.ArgumentParser(
        prog="python -m orchestrator",
        usage=f"%(prog)s [{' | '.join(NAMES)}] [key=value ...] [options]",
        description=ABOUT,
        epilog="\n".join(["presets:", *presets, "", "keys, with their defaults:", *keys]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-c", "--cfg", choices=["job"], help="print the config, and do not train")
    add("--json", action="store_true", help="print a plan, trials or a diagnosis as JSON")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
    add("-cd", "--config-dir", metavar="DIR", help="a folder with presets of your own")
    add("-cn", "--config-name", metavar="NAME", help="a file there to use in place of config.yaml")
    add("-m", "--multirun", action="store_true", help="one run for each value: optim.lr=1e-4,1e-3")
    return parser
