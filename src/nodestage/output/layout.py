"""Telling from its path what a file under `{checkpoints}` is. It does no IO.

Scripts keep checkpoints, logs and configs in one folder, and each framework in its own way. The
words that they use are much the same, and `train.checkpoint_pattern` overrides them.
"""

from __future__ import annotations

import enum
import fnmatch
import functools
import re
from dataclasses import dataclass

from nodestage.protocol.checkpoints import Commit, Priority


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.DOTALL)


def _word(words: str) -> re.Pattern[str]:
    return _pattern(rf"(?<![a-z])({words})(?![a-z])")


_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
# Numbers that count ranks or pieces, and not time.
_SHARD_NUMBER = _pattern(
    r"(?<![a-z])(rank|shard|node|part|worker|proc|process|host|gpu|layer|expert|[tpdm]p)[-_=]?"
    r"\d+(_\d+)*|\d+-of-\d+|^__\d+(_\d+)?(?=\.)|(rng_state|random_states)_\d+"
)
_STEP = _pattern(r"(step|epoch|iter|iteration|update|checkpoint|ckpt)s?[-_=.]?\d")
_TIME_STEP = _pattern(r"(step|epoch|iter|iteration|update)s?[-_=.]?\d")
_AFFIX = r"(model|checkpoint|ckpt|state|weights|net|optimizer|optim)"
_ROLE = _pattern(
    rf"({_AFFIX}[-_.])*(?P<role>last|latest|best|final)([-_.]{_AFFIX})*([-_=v]+[\d.]+)*(\.\w+)*"
)
_BEST = _word("best")
_CHECKPOINT_WORD = _word("checkpoints?|ckpts?|snapshots?|state")
_STATE_WORD = _word("checkpoint|ckpt|state|meta|metadata|optim|optimizer|scheduler|rng|step|epoch")

_UNFINISHED = _pattern(
    r"(\.te?mp|te?mp[-_.]).*|.*[-_.](tmp|incomplete)([-_.].*)?|.*\.(temp|part|partial)"
)
_HIDDEN = _pattern(r"\..*|.*\.lock")
_ORBAX_TEMPORARY = _pattern(r"\.orbax-checkpoint-tmp(-\d+)?(?=/)")
_TEMPORARY_AFFIX = _pattern(r"^\.?te?mp[-_.]|^\.|[-_.](te?mp|part)([-_.]\w+)?$")
_DCP_METADATA = ".metadata"

_WEIGHTS = _pattern(r".*\.(pt|pth|ckpt|safetensors|bin|distcp|tar|h5|keras|msgpack|onnx)")
_TEXT = _pattern(r".*\.(txt|json|xml)")
_ARRAYS = _pattern(r".*\.(npy|npz|pkl|pickle|parquet)")
_SURELY_LOG = _pattern(r".*\.(log|out|err)|.*tfevents.*|(.*[-_])?logs?([-_].*)?\.txt|progress\.txt")
_LOG_FILE = _pattern(r".*\.(csv|tsv|jsonl|png|jpe?g|gif|svg|pdf|html|mp4|wav|prof|trace\.json)")
_LOG_FOLDER = _pattern(r"wandb|mlruns|\.aim|\.neptune|tb|tensorboard|tb_logs")
_PREDICTIONS = _word("predictions?|preds?|submission|logits")
_RESULT_WORD = _word("results?|metrics?|scores?|eval|evaluation|samples?|logs?|history|summary")
_CONFIG = _pattern(
    r".*\.(ya?ml|toml|ini|cfg|py|sh|md|jinja|index\.json)|latest_train_state\.pt|(.*[-_.])?"
    r"(config|cfg|args|opts?|options|h?params|settings|vocab|merges|labels|classes|tokenizer"
    r"|tokens|spiece)([-_.].*)?\.(json|txt|model|pkl)"
)
_POINTER = _pattern(
    r"checkpoint|(.*[-_])?(latest|last|best)([-_].*)?\.(txt|json)|(latest|last|best)(_\w+)?"
)


class Kind(enum.Enum):
    CHECKPOINT = enum.auto()
    CONFIG = enum.auto()  # kept in `output/files`, and copied into the checkpoints beside it
    RESULT = enum.auto()  # the same, unless it lies directly under `{checkpoints}`
    LOG = enum.auto()  # kept in `output/files` alone
    TEMPORARY = enum.auto()  # kept only if it is still there when the job completes

    @property
    def is_mirrored(self) -> bool:
        return self in (Kind.CONFIG, Kind.RESULT, Kind.LOG)


@dataclass(frozen=True)
class Place:
    """What a file is, and to which checkpoint it belongs or beside which it lies."""

    kind: Kind
    path: str  # as it will be once a temporary folder around it is renamed
    name: str  # of the checkpoint: the file itself, or a folder around it
    group: str = ""  # the same for names that are saved together, such as a model and its optimizer
    priority: Priority = Priority.NEVER  # going by this path alone
    steps: tuple[str, ...] = ()  # the numbers that tell it from the others of its series
    is_named: bool = False  # its name or the job's pattern says that it is a checkpoint


@functools.lru_cache(maxsize=1 << 12)
def series_of(name: str) -> str:
    """Return the name without its numbers: `step-100` and `step-2000` are of one series."""
    return re.sub(_NUMBER, "#", name)


def series_pattern(series: str) -> str:
    """Return a regular expression for the last part of any name of this series."""
    return _NUMBER.join(map(re.escape, series.rpartition("/")[2].split("#")))


def may_be_pointer(path: str) -> bool:
    return bool(_POINTER.fullmatch(path.rpartition("/")[2]))


def is_best(name: str) -> bool:
    return bool(_BEST.search(name))


def counts_time(name: str) -> bool:
    """Return whether the name says that its number is a step, and so cannot be a rank."""
    return bool(_TIME_STEP.search(name))


def is_unfinished(path: str) -> bool:
    """Return whether the file's name says that it is still to be renamed or removed."""
    return bool(_UNFINISHED.fullmatch(path.rpartition("/")[2]))


def is_shard(path: str) -> bool:
    """Return whether a number in the path counts ranks or pieces."""
    return any(_SHARD_NUMBER.search(part) for part in path.split("/"))


def _is_temporary(part: str, depth: int) -> bool:
    hidden = depth == 0 and part != _DCP_METADATA and _HIDDEN.fullmatch(part)
    return bool(hidden or is_unfinished(part) or part == "__pycache__")


def steps_of(part: str) -> tuple[str, ...]:
    numbers = re.findall(_NUMBER, _SHARD_NUMBER.sub("", re.sub(r"\.[a-z]\w*$", "", part)))
    return tuple(number.lstrip("0") or "0" for number in numbers)


def _names_a_checkpoint(part: str, depth: int) -> bool:
    return bool(_STEP.search(part) or _ROLE.fullmatch(part) or (depth == 0 and part.isdigit()))


def _in_counting_order(path: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path)]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


class Layout:
    """One job's rules for its folder."""

    def __init__(
        self, pattern: str | None = None, marker: str | None = None, *, appear_whole: bool = False
    ) -> None:
        """With `appear_whole`, each thing in the folder is a checkpoint that is renamed there."""
        self.pattern = pattern
        self.marker = marker
        self.appear_whole = appear_whole
        self._pattern = pattern.strip("/").split("/") if pattern else []
        self.place = functools.lru_cache(maxsize=1 << 14)(self._place)

    def is_marker(self, path: str) -> bool:
        return bool(self.marker) and _matches(path.split("/"), f"**/{self.marker}".split("/"))

    def resume_name(self, name: str) -> str:
        """Return what `{resume}` names: the pattern's match, or else the top of the path."""
        return name if self.match(name) else name.partition("/")[0]

    def resume_path(self, commit: Commit) -> str:
        """Return the same for a commit, which may have been made before the job had a pattern."""
        matches = filter(None, (self.match(file.path) for file in commit.files))
        return self.match(commit.name) or max(matches, key=_in_counting_order, default=commit.name)

    def match(self, path: str) -> str | None:
        """Return the beginning of the path that the job's pattern matches."""
        parts = path.split("/")
        ends = range(1, len(parts) + 1) if self._pattern else ()
        return next(("/".join(parts[:n]) for n in ends if _matches(parts[:n], self._pattern)), None)

    def _place(self, path: str) -> Place:
        parts = _ORBAX_TEMPORARY.sub("", path).split("/")
        if self.appear_whole:
            kind = Kind.TEMPORARY if _is_temporary(parts[0], 0) else Kind.CHECKPOINT
            return Place(kind, path, parts[0], parts[0], Priority.REGULAR, is_named=True)
        for depth, part in enumerate(parts):
            is_folder = depth < len(parts) - 1
            if is_folder and _LOG_FOLDER.fullmatch(part):
                return Place(Kind.LOG, path, parts[0])
            if _is_temporary(part, depth) and not self.is_marker("/".join(parts[: depth + 1])):
                parts[depth] = _TEMPORARY_AFFIX.sub("", part)
                if not (is_folder and parts[depth] != part and self._is_named(parts, depth)):
                    return Place(Kind.TEMPORARY, path, parts[0])
            if self._is_named(parts, depth):
                return self._named(parts, depth)
        return self._unnamed(parts)

    def _is_named(self, parts: list[str], depth: int) -> bool:
        if match := self.match("/".join(parts)):
            return match.count("/") == depth
        return _names_a_checkpoint(parts[depth], depth)

    def _named(self, parts: list[str], depth: int) -> Place:
        path, name, part = "/".join(parts), "/".join(parts[: depth + 1]), parts[depth]
        matched, steps, is_file = self.match(path) is not None, steps_of(part), name == path
        if _SURELY_LOG.fullmatch(parts[-1]):
            return Place(Kind.LOG, path, name, steps=() if is_file else steps)
        holds_results = any(map(_RESULT_WORD.fullmatch, parts[:depth]))
        may_be_side = is_file or (holds_results and not _CHECKPOINT_WORD.search(part))
        if may_be_side and not matched and (kind := _side_kind(parts)):
            return Place(kind, path, parts[0])
        role = found["role"].lower() if (found := _ROLE.fullmatch(part)) else ""
        if steps:
            group = f"{is_best(name)} {steps}"
        else:
            group = "/".join([*parts[:depth], role if is_file and role else part])
        if self._pattern:
            priority = Priority.REGULAR if matched else Priority.NEVER
        elif is_file and may_be_pointer(part) and not _TEXT.fullmatch(part) and role == "latest":
            priority = Priority.TEXT
        else:
            priority = Priority.EXTRA if is_best(name) or role == "final" else Priority.REGULAR
        return Place(Kind.CHECKPOINT, path, name, group, priority, steps, is_named=True)

    def _unnamed(self, parts: list[str]) -> Place:
        """Place a file by what is directly under `{checkpoints}`, as nothing else names it."""
        path, name, is_file = "/".join(parts), parts[0], len(parts) == 1
        steps = steps_of(name)
        if not self.is_marker(path) and (kind := _side_kind(parts)):
            return Place(kind, path, name, steps=() if is_file else steps)
        is_text = bool(_TEXT.fullmatch(parts[-1]))
        if steps:
            group = f"{is_best(name)} {steps}"
        else:
            alone = (
                is_best(name) or may_be_pointer(name) or (is_text and not _STATE_WORD.search(name))
            )
            group = "" if is_file and not alone else name
        if self._pattern:
            priority = Priority.NEVER
        elif is_file and may_be_pointer(name) and is_text:
            priority = Priority.TEXT
        elif _CHECKPOINT_WORD.search(name) and not is_best(name):
            priority = Priority.REGULAR
        else:
            priority = Priority.TEXT if is_text else Priority.EXTRA
        return Place(Kind.CHECKPOINT, path, name, group, priority, steps)


def _side_kind(parts: list[str]) -> Kind | None:
    """Return the kind of a file that is no part of a checkpoint, or None if it may be one."""
    *folders, file = parts
    if _SURELY_LOG.fullmatch(file):
        return Kind.LOG
    if _CONFIG.fullmatch(file):
        return Kind.CONFIG
    if _LOG_FILE.fullmatch(file) or _PREDICTIONS.search(file):
        return Kind.RESULT
    if _WEIGHTS.fullmatch(file) or re.search(_AFFIX, file):
        return None
    is_data = _TEXT.fullmatch(file) or _ARRAYS.fullmatch(file)
    in_results = any(_RESULT_WORD.fullmatch(each) or _PREDICTIONS.search(each) for each in folders)
    return Kind.RESULT if is_data and (in_results or _RESULT_WORD.search(file)) else None
