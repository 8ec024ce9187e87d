"""What a run found, and its JSON form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from plait.bench.card import Card
from plait.bench.families.base import Benchmark
from plait.bench.families.host import HOST
from plait.bench.peers import PLAIT

FORMAT = 1


class ResultsError(ValueError):
    """Files of results cannot be read or merged."""


@dataclass
class Measurement:
    status: Literal["ok", "wrong", "failed"]
    us: float | None = None  # for one layer
    error: float | None = None  # relative L2, the largest of any sampled part
    graph: bool = True  # False if it could not be captured, and was timed eagerly
    backend: str = ""  # plait's
    message: str = ""
    scratch_bytes: int | None = None  # plait's, where the row has `qkv_bytes`
    mode: str = ""  # which of several ways it took


@dataclass
class Row:
    family: str
    case: str
    nbytes: int
    flops: int
    floor_us: float
    contenders: dict[str, Measurement] = field(default_factory=dict)
    qkv_bytes: int | None = None

    def times(self) -> dict[str, float]:
        return {name: result.us for name, result in self.contenders.items() if result.us is not None}


@dataclass
class CompileTime:
    status: Literal["ok", "failed"]
    seconds: float | None = None
    kernels: int | None = None
    message: str = ""
    cached_seconds: float | None = None


@dataclass
class Generated:
    """A run of `generate` in Transformers."""

    contender: str
    compiled: bool
    status: Literal["ok", "wrong", "failed"]
    first_token_ms: float | None = None
    tokens_per_s: float | None = None
    error: float | None = None  # relative L2, of the logits against the stock model's
    message: str = ""

    @property
    def name(self) -> str:
        return self.contender + (", compiled" if self.compiled else "")


@dataclass
class Results:
    card: Card
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    compile: dict[str, CompileTime] = field(default_factory=dict)  # by model
    missing: dict[str, str] = field(default_factory=dict)  # why, by peer
    runs: int = 1
    generation: dict[str, Generated] = field(default_factory=dict)  # by name

    def _place(self, new: Row) -> Row:
        """The row for the same case, or else `new`, added."""
        for row in self.rows:
            if (row.family, row.case) == (new.family, new.case):
                return row
        self.rows.append(new)
        return new

    def add(self, case: Benchmark, contender: str, result: Measurement) -> None:
        floor_us = 0.0 if case.family == HOST else self.card.floor_us(case.nbytes, case.flops)
        row = Row(case.family, case.name, case.nbytes, case.flops, floor_us, qkv_bytes=case.qkv_bytes)
        self._place(row).contenders[contender] = result

    def update(self, later: "Results") -> None:
        """Takes in another run on the same card. Where both have a result, the later one stays."""
        for row in later.rows:
            merged = self._place(row)
            merged.contenders.update(row.contenders)
            merged.qkv_bytes = row.qkv_bytes or merged.qkv_bytes
        self.versions |= later.versions
        self.compile |= later.compile
        self.generation |= later.generation
        measured = {name for row in self.rows for name in row.contenders}
        self.missing = {name: why for name, why in (self.missing | later.missing).items() if name not in measured}
        self.runs += later.runs

    def families(self) -> dict[str, list[Row]]:
        names = dict.fromkeys(row.family for row in self.rows)
        return {name: [row for row in self.rows if row.family == name] for name in names}

    def plait_failures(self) -> int:
        statuses = [row.contenders[PLAIT].status for row in self.rows if PLAIT in row.contenders]
        statuses += [run.status for run in self.generation.values() if run.contender == PLAIT]
        return sum(status != "ok" for status in [*statuses, *(result.status for result in self.compile.values())])

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run which is killed leaves a whole one."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1, allow_nan=False) + "\n")
        draft.replace(path)


def _read(path: Path) -> Results:
    try:
        data = json.loads(path.read_text())
        if (version := data.pop("format")) == FORMAT:
            for row in data["rows"]:
                row["contenders"] = {name: Measurement(**result) for name, result in row["contenders"].items()}
            data["rows"], data["card"] = [Row(**row) for row in data["rows"]], Card(**data["card"])
            data["compile"] = {model: CompileTime(**result) for model, result in data["compile"].items()}
            data["generation"] = {name: Generated(**run) for name, run in data["generation"].items()}
            return Results(**data)
    except OSError as error:
        raise ResultsError(f"cannot read {path} ({error.strerror}): check the path") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ResultsError(f"{path} does not hold results: pass a JSON file that plait bench wrote") from error
    raise ResultsError(
        f"{path} has format {version}, but this plait reads format {FORMAT}: use the plait that wrote it"
    )


def load(paths: Sequence[Path]) -> Results:
    """Reads one or more files of the same card as one."""
    merged = _read(paths[0])
    for path in paths[1:]:
        later = _read(path)
        if later.card.name != merged.card.name:
            raise ResultsError(
                f"{path} was measured on {later.card.name}, but {paths[0]} on {merged.card.name}: show them separately"
            )
        merged.update(later)
    return merged
