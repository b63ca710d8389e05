"""This module chooses the data among a folder's files, by their names.

It leaves out notes, metadata, copies of other files, and the splits that were not asked for.
"""

import json
import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from orchestrator.data.files.file import KINDS, DataFile, read_errors
from strategies import UserError

Files = dict[str, DataFile]
"""Maps paths below the folder that the user named to their files."""

TEMPORARY = re.compile(
    r"(.*/)?((\.[^/]*|__MACOSX|__pycache__|_temporary|[^/]*\.egg-info)(/.*)?"
    r"|~\$[^/]*|#[^/]*#|_SUCCESS|Thumbs\.db|desktop\.ini|cache-[0-9a-f]{8,}[^/]*\.arrow"
    r"|[^/]*(~|\.(bak|orig|swp|tmp|crdownload|incomplete)|:Zone\.Identifier))"
)
"""These are hidden files, and what editors, file managers, downloads and `datasets` leave."""
NEVER_DATA = re.compile(
    r"(read_?me([-_. ].*)?|(licen[cs]e|changelog|contributing|code_of_conduct|copying|requirements)"
    r"([-_.][^ ]*)?)\.(txt|text|md|rst)"
    r"|(dataset[-_](infos?|dict|metadata)|state|(\w+_)?config|package(-lock)?|croissant"
    r"|tokenizer|vocab|added_tokens|special_tokens_map)\.json|merges\.txt",
    re.IGNORECASE,
)
USUAL_METADATA = re.compile(r"(.*/)?((README|LICEN[CS]E)(\.\w+)?|dataset_\w+\.json)")
NOTES = re.compile(
    r"(.*[-_. ])?(notes?|read ?me|info|about|description|card|datasheet|sources?|citations?|credits"
    r"|authors|notice|changes|history|todo|terms|version|log|stats|statistics|summary|manifest"
    r"|meta(data)?|schema|index|vocab|checksums?|(sha\d*|md5)(sums?)?)([-_. ]?\d+)?"
    r"\.(txt|text|md|rst)"
    r"|(info|stats|statistics|summary|manifest|meta(data)?|schema|index)\.json"
    r"|(?-i:[A-Z_]+)\.md",
    re.IGNORECASE,
)
"""These are notes if the folder has files of rows. Among text files alone they may be the data."""
TRAIN = re.compile(r"train(ing)?(set|data|split|val)?")
HELD_OUT = re.compile(
    r"(test(s|ing)?|val|valid(ation|ate)?|dev(el|elopment|test)?|eval(s|uation)?|h[eo]ldout)"
    r"(set|data|split)?s?"
)
SPLIT = re.compile(f"{TRAIN.pattern}|{HELD_OUT.pattern}")
TOPICS = {"training", "testing", "evaluation", "development"}
"""These words name splits, but they are also common subjects of documents."""
FILLERS = {"set", "data", "dataset", "split", "of", "part", "shard", "raw", "tokens"}
ALL_SPLITS = re.compile(
    r"(.*/)?(all|full|combined|merged|complete|original|raw)([-_ ]?data(set)?)?|data(set)?",
    re.IGNORECASE,
)
"""Beside a train split and a held-out one, such a file is the whole from which they were cut."""
COPY = re.compile(
    r"(?<![^/])(copy of |(backups?|bak|old)/)"
    r"|[-_. ]+\(?(copy|kopie|copie|copia|backup|bak|old|orig)([-_ ]?\(?\d+\)?)?\)?(?=[./])",
    re.IGNORECASE,
)
NUMBERED_COPY = re.compile(r" ?\(\d+\)(?=[./])")
SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
FORMAT_FOLDERS = {"data", *(suffix[1:] for suffix in KINDS)}


def choose(files: Files, for_eval: bool) -> tuple[Files, list[str]]:
    """Returns the files to read, and warnings about choices that the user may not expect."""
    files = {
        name: file
        for name, file in _listed_by_datasets(files).items()
        if file.suffix in KINDS and not is_never_data(name)
    }
    if any(file.kind != "text" and not is_note(name) for name, file in files.items()):
        files = {name: file for name, file in files.items() if not is_note(name)}
    splits = splits_of(files)
    if any(split == "train" and files[name].kind != "text" for name, split in splits.items()):
        files = {n: file for n, file in files.items() if file.kind != "text" or n in splits}
    wanted = _split(files, splits, for_eval)
    held_out = [name for name in files if name not in wanted]
    files, warnings = without_copies(wanted, likely_copies(wanted))
    if held_out and not for_eval and "train" not in splits.values():
        warnings.append(f"{some(held_out)}: named like held-out data, so not trained on")
    for name, file in files.items():
        other = files.get(original := NUMBERED_COPY.sub("", name))
        if other and original != name:
            raise UserError(
                f"{file.name} is named like a copy of {original}, but it differs. "
                "Remove one of them, or name the files to read in data.path."
            )
    text = [name for name, file in files.items() if file.kind == "text"]
    if text and len(text) < len(files):
        warnings.append(f"{some(text)}: read as plain text, beside the files of rows")
    return files, warnings


def is_never_data(name: str) -> bool:
    return bool(TEMPORARY.fullmatch(name) or NEVER_DATA.fullmatch(name.rpartition("/")[2]))


def goes_without_saying(name: str, files: Files) -> bool:
    """Returns whether no user could expect this file to be read."""
    if (path := PurePosixPath(name)).name == "state.json":  # It may also be a user's own rows.
        return str(path.with_name("dataset_info.json")) in files or bool(TEMPORARY.fullmatch(name))
    return bool(TEMPORARY.fullmatch(name) or USUAL_METADATA.fullmatch(name))


def is_note(name: str) -> bool:
    return bool(NOTES.fullmatch(name.rpartition("/")[2]))


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _listed_by_datasets(files: Files) -> Files:
    """Keeps, of a folder that `save_to_disk` wrote, only the shards and splits that it lists."""
    arrow_folders = {PurePosixPath(name).parent for name in files if name.endswith(".arrow")}
    dropped = set()
    for name, file in files.items():
        if not name.endswith(".json"):
            continue
        folder, base = (path := PurePosixPath(name)).parent, path.name
        is_saved = folder in arrow_folders or str(folder / "dataset_info.json") in files
        if base == "state.json" and is_saved and (listed := _field(file, "_data_files")):
            shards = {str(folder / shard["filename"]) for shard in listed}
            if missing := shards - files.keys():
                raise UserError(f"{file.name} lists {min(missing)}, which is missing. Restore it.")
            dropped |= {n for n in files if PurePosixPath(n).parent == folder} - shards
        elif base == "dataset_dict.json" and (splits := _field(file, "splits")):
            stale = {f for f in arrow_folders if f.parent == folder and f.name not in splits}
            dropped |= {n for n in files if PurePosixPath(n).parent in stale - {folder}}
    return {name: file for name, file in files.items() if name not in dropped}


def _field(file: DataFile, key: str) -> list[Any] | None:
    with read_errors(file.name), file.open() as raw:
        content = json.load(raw)
    return content.get(key) if isinstance(content, dict) else None


def _words(name: str) -> list[str]:
    """Returns the words of a name: "my", "test" and "set" for myTestSet2.jsonl."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return re.sub(r"\b(h[eo]ld) out\b", r"\1out", words).split()


def _stem(name: str, file: DataFile) -> str:
    stem = name.rpartition(".")[0] if file.compression else name
    return stem[: len(stem) - len(file.suffix)]


def splits_of(files: Files) -> dict[str, str]:
    """Maps each file that is named after a split to "train", or to its word for a held-out split.

    The last such word of a path decides. A document's title may hold one by chance, as in
    test-driven-design.md, so for text it must end a name unless some file is named "train".
    """
    parts = {n: [_words(part) for part in _stem(n, file).split("/")] for n, file in files.items()}
    parts = _without_topics(parts, files)
    has_train = any(TRAIN.fullmatch(w) for path in parts.values() for part in path for w in part)
    splits = {}
    for name, path in parts.items():
        for part in path:
            words = [word for word in part if word not in FILLERS]
            for word in words if has_train or files[name].kind != "text" else words[-1:]:
                if TRAIN.fullmatch(word) or HELD_OUT.fullmatch(word):
                    splits[name] = "train" if TRAIN.fullmatch(word) else word
    if "train" not in splits.values():  # A name such as train_val.jsonl is then the training data.
        both = [name for name in splits if any(map(TRAIN.fullmatch, parts[name][-1]))]
        splits |= dict.fromkeys(both if len(splits) == len(files) else (), "train")
    return splits


def _without_topics(parts: dict[str, list[list[str]]], files: Files) -> dict[str, list[list[str]]]:
    """Blanks the words that name a subject, as in a manual's training.md and evaluation.md."""
    words = {name: {word for part in path for word in part} for name, path in parts.items()}
    if any("train" in found for found in words.values()):
        return parts
    has_training = any("training" in found for found in words.values())
    pages = {name for name in parts if files[name].suffix in (".md", ".rst")}
    is_manual = any(not any(map(SPLIT.fullmatch, words[name])) for name in pages)

    def is_topic(name: str, word: str, position: int) -> bool:
        if is_manual and name in pages:
            return word in TOPICS
        # This keeps software_development.jsonl, but not development.jsonl.
        return word == "development" and position > 0 and not has_training

    return {
        name: [["" if is_topic(name, w, n) else w for n, w in enumerate(part)] for part in path]
        for name, path in parts.items()
    }


def _split(files: Files, splits: dict[str, str], for_eval: bool) -> Files:
    """Returns the held-out files if `for_eval` and there are any, and otherwise the other files."""
    held_out = {name: files[name] for name, split in splits.items() if split != "train"}
    rest = {name: file for name, file in files.items() if name not in held_out}
    if for_eval or not held_out:
        return held_out or files
    if not rest and len(set(splits.values())) > 1:
        raise UserError(
            f"{some([file.name for file in files.values()])} are all named as held-out data. "
            "Name the files to train on in data.path."
        )
    if "train" in splits.values():
        wholes = {n for n in rest.keys() - splits.keys() if ALL_SPLITS.fullmatch(_stem(n, rest[n]))}
        rest = {name: file for name, file in rest.items() if name not in wholes}
    return rest or files


def without_copies(files: Files, copies: dict[str, str]) -> tuple[Files, list[str]]:
    """Returns the files that are not in `copies`, and a warning that names those that are."""
    pairs = [f"{name} (of {original})" for name, original in copies.items()]
    kept = {name: file for name, file in files.items() if name not in copies}
    return kept, [f"Left out as a copy: {some(pairs)}"] if pairs else []


def exact_copies(files: Files) -> dict[str, str]:
    """Maps each link to another file, and each compressed file beside its source, to that file."""
    first: dict[str, str] = {}
    copies = {}
    for name, file in files.items():
        if file.compression and (source := name.rpartition(".")[0]) in files:
            copies[name] = source
        elif first.setdefault(file.identity, name) != name:
            copies[name] = first[file.identity]
    return copies


def likely_copies(files: Files) -> dict[str, str]:
    """Maps each backup of a file, and each file that repeats one in another format, to that one."""
    copies = exact_copies(files)
    formats = defaultdict(list)
    for name, file in files.items():
        original = COPY.sub("", name)
        numbered = files.get(unnumbered := NUMBERED_COPY.sub("", name))
        if original != name and original in files and original not in copies:
            copies[name] = original
        elif unnumbered != name and numbered and numbered.size == file.size:
            copies[name] = unnumbered
        elif name not in copies:
            *folders, stem = SHARD.sub("", _stem(name, file)).split("/")
            formats[(*(f for f in folders if f.lower() not in FORMAT_FOLDERS), stem)].append(name)
    rank = {suffix: number for number, suffix in enumerate(KINDS)}
    for names in formats.values():
        best = min(names, key=lambda name: rank.get(files[name].suffix, len(rank)))
        if files[best].kind != "text":
            copies |= {name: best for name in names if files[name].suffix != files[best].suffix}
    return copies
