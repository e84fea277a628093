"""Telling from its path what a file under `{checkpoints}` is. It does no IO.

Scripts keep checkpoints, logs and configs in one folder, and each framework in its own way. The
words that they use are much the same, and `train.checkpoint_pattern` overrides them.
"""

from __future__ import annotations

import enum
import fnmatch
import functools
import re
from collections.abc import Sequence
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
_TIME_STEP = _pattern(r"(step|epoch|iter|iteration|update)s?[-_=.]?\d+(\D*|\.[a-z]\w*)$")
_AFFIX = r"(model|checkpoint|ckpt|state|weights|net|optimizer|optim)"
_ROLE = _pattern(
    rf"({_AFFIX}[-_.])*(?P<role>last|latest|best|final)([-_.]{_AFFIX})*([-_=v]+[\d.]+)*(\.\w+)*"
)
_BEST = _word("best")
_CHECKPOINT_WORD = _word("checkpoints?|ckpts?|snapshots?|state")
_STATE_WORD = _word(
    "checkpoint|ckpt|state|meta|metadata|optim|optimizer|scheduler|rng|step|epoch|iter|iteration"
)
_PART_OF_STATE = _pattern(r"model|weights|ema|optim|optimizer|scheduler|rng")  # a folder's name
_SELDOM_LOADED = _pattern(r"optim|sched|scaler|rng|random_state|args|\.(bak|old)$|^\.")
# The numbers in a folder's name tell apart jobs within a job, such as folds, unless it is one of
# these, which a script makes anew at each start or step.
_PASSING_FOLDER = _pattern(r"version_\d+|\d+|.*(\d\d-\d\d-\d\d|\d{6}).*")

_UNFINISHED = _pattern(
    r"(\.te?mp|tmp[-_.]|temp\.).*|.*[-_.](tmp|incomplete)([-_.].*)?|.*\.(temp|part|partial)"
)
_HIDDEN = _pattern(r"\..*|.*\.lock")
_ORBAX_TEMPORARY = _pattern(r"\.orbax-checkpoint-tmp(-\d+)?(?=/)")
_TEMPORARY_AFFIX = _pattern(r"^\.?te?mp[-_.]|^\.|[-_.](te?mp|part)([-_.]\w+)?$")
_DCP_METADATA = ".metadata"

_TEXT = _pattern(r".*\.(txt|json|xml)")
_ARRAYS = _pattern(r".*\.(npy|npz|parquet|db|sqlite3?)")
_PICKLE = _pattern(r".*\.(pkl|pickle)")
_SURELY_LOG = _pattern(
    r"(.*\.(log|out|err)|(.*[-_])?logs?([-_].*)?\.txt|std(out|err)(\.txt)?)(\.(rank)?\d+)?"
    r"|.*tfevents.*"
)
_LOG_FILE = _pattern(r".*\.(csv|tsv|jsonl|png|jpe?g|gif|svg|pdf|html|mp4|wav|prof|trace\.json)")
_LOG_FOLDER = _pattern(r"wandb|mlruns|\.aim|\.neptune|tb|tensorboard|tb_logs")
_PREDICTIONS = _word("predictions?|preds?|submission|logits")
_ONLY_PREDICTIONS = _pattern(r"((val|valid|test|eval)[-_])?(predictions?|preds|logits)(?![a-z]).*")
_RESULT_WORD = _word(
    "results?|metrics?|scores?|eval|evaluation|samples?|logs?|history|summary|losses"
)
_CONFIG = _pattern(
    r".*\.(ya?ml|toml|ini|cfg|py|sh|md|jinja|index\.json)|latest_train_state\.pt|(.*[-_.])?"
    r"(config|cfg|args|opts?|options|h?params|settings|vocab|merges|labels|classes|tokenizer"
    r"|tokens|spiece)([-_.].*)?\.(json|txt|model)"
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
    *folders, last = name.split("/")
    return "/".join([*map(_without_passing_numbers, folders), without_numbers(last)])


def without_numbers(text: str) -> str:
    return re.sub(_NUMBER, "#", text)


def _without_passing_numbers(folder: str) -> str:
    if _PASSING_FOLDER.fullmatch(folder) or _STEP.search(folder):
        return without_numbers(folder)
    return _SHARD_NUMBER.sub(lambda found: without_numbers(found[0]), folder)


def main_name(in_written_order: Sequence[str]) -> str:
    """Of names that are saved together, return the one that a script is most likely to load."""

    def is_likely(name: str) -> bool:
        last = name.rpartition("/")[2]
        return not (_SELDOM_LOADED.search(last) or _TEXT.fullmatch(last) or _ARRAYS.fullmatch(last))

    names = [name for name in in_written_order if is_likely(name)] or in_written_order
    named = [name for name in names if _ROLE.fullmatch(name.rpartition("/")[2])] or names
    return min(name for name in named if series_of(name) == series_of(named[-1]))


def series_pattern(series: str) -> str:
    """Return a regular expression for the last part of any name of this series."""
    return _NUMBER.join(map(re.escape, series.rpartition("/")[2].split("#")))


def may_be_pointer(path: str) -> bool:
    return bool(_POINTER.fullmatch(path.rpartition("/")[2]))


def is_best(name: str) -> bool:
    return bool(_BEST.search(name))


def counts_time(name: str) -> bool:
    """Return whether the name says that its last number is a step, and so cannot be a rank."""
    return bool(_TIME_STEP.search(_SHARD_NUMBER.sub("", name)))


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
        folder, is_pointer = series_of(name).rpartition("/")[0], is_file and may_be_pointer(part)
        if steps:
            group = f"{is_best(name)} {re.findall(_NUMBER, folder)} {steps}"
        elif is_file and role in ("last", "latest") and not is_pointer:
            group = folder  # with the unnumbered files beside it, such as an optimizer's
        else:
            group = f"{folder}/{role if is_file and role else without_numbers(part)}"
        if self._pattern:
            priority = Priority.REGULAR if matched else Priority.NEVER
        elif is_pointer and part == "latest":
            priority = Priority.TEXT
        elif is_file and _is_data(part) and not (_STEP.match(part) or role):
            priority = Priority.TEXT  # such as `val_epoch3.json`
        else:
            priority = Priority.EXTRA if is_best(name) or role == "final" else Priority.REGULAR
        return Place(Kind.CHECKPOINT, path, name, group, priority, steps, is_named=True)

    def _unnamed(self, parts: list[str]) -> Place:
        """Place a file by what is directly under `{checkpoints}`, as nothing else names it."""
        path, name, is_file = "/".join(parts), parts[0], len(parts) == 1
        steps = steps_of(name)
        if not self.is_marker(path) and (kind := _side_kind(parts)):
            return Place(kind, path, name, steps=() if is_file else steps)
        is_data = _is_data(parts[-1]) and not _STATE_WORD.search(name) and not is_shard(name)
        if steps:
            group = f"{is_best(name)} [] {steps}"
        elif is_best(name) or may_be_pointer(name) or (is_file and is_data):
            group = name
        else:
            group = "" if is_file or _PART_OF_STATE.fullmatch(name) or is_shard(name) else name
        if self._pattern:
            priority = Priority.NEVER
        elif is_data and (is_file or _TEXT.fullmatch(parts[-1])):
            priority = Priority.TEXT
        else:
            priority = Priority.TEXT if may_be_pointer(name) and "." in name else Priority.EXTRA
        return Place(Kind.CHECKPOINT, path, name, group, priority, steps)


def _is_data(file: str) -> bool:
    """Return whether the file is of a form that more often holds figures than a model."""
    return bool(_TEXT.fullmatch(file) or (_ARRAYS.fullmatch(file) and not re.search(_AFFIX, file)))


def _side_kind(parts: list[str]) -> Kind | None:
    """Return the kind of a file that is no part of a checkpoint, or None if it may be one."""
    *folders, file = parts
    if _SURELY_LOG.fullmatch(file):
        return Kind.LOG
    if _CONFIG.fullmatch(file) and not re.fullmatch(
        r"(last|state|checkpoint|ckpt)[-_\d]*\.ya?ml", file
    ):
        return Kind.CONFIG
    if _LOG_FILE.fullmatch(file) or _ONLY_PREDICTIONS.fullmatch(file):
        return Kind.RESULT
    if re.search(_AFFIX, file) or not (_is_data(file) or _PICKLE.fullmatch(file)):
        return None
    in_results = any(_RESULT_WORD.fullmatch(each) or _PREDICTIONS.search(each) for each in folders)
    is_result = in_results or _RESULT_WORD.search(file) or _PREDICTIONS.search(file)
    return Kind.RESULT if is_result else None
