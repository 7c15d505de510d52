"""The migration of checkpoint formats 1 and 2, whose stage files are named by their position in the job.

A stage's identity depends on inputs that exist only once the job reaches it, so each file is converted at that point.
This module is the only record of how those formats differ. A change to what `auto` trains needs a rule here.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.stage_file import NamedArrays, Shape, read_array_shapes, read_stage_file, write_stage_file

NO_POSITION = 0  # positions count from 1
# The stored arrays of skip-gram and LINE, and of a decoder, in the order of today's. Torch stages number theirs.
ARRAY_NAMES = ("inputs", "outputs", "table", "squares", "average", "kept", "best")
PROGRESS_KEYS = {"steps": "step_count", "total": "loss_sum", "last_gain": "last_improved_epoch", "kept": "best_epoch"}
# Stages of `classify`'s `auto` that those versions trained in torch, with other random draws.
NUMPY_STAGE_NAMES = ("node-mlp", "node-grand")
# Version 1 trained a featureless GNN on structural inputs first. Today that follows the walks and the GNN on them.
GNN_POSITION_OFFSETS = {("structural", "walks"): 1, ("structural",): -2}
UNTRIED_DECODER_DECAY = 0.3  # of the strongly regularized candidate, which version 1 did not train


@dataclass
class CheckpointMigration:
    """Follows a job's stages in order, and finds the old file of each."""

    directory: Path
    version: int
    task: str
    settings: dict[str, Any]  # the job's
    position: int = 0  # of the current stage in the old job
    stage_names: list[str] = field(default_factory=list)
    has_diverged: bool = False  # an earlier stage differs, so the old job may have selected other candidates

    def migrate(self, identity: StageIdentity, arrays: NamedArrays, path: Path) -> bool:
        """Convert the next stage's old file to `path` through `arrays`. Return False if that file is unusable."""
        self.position += 1
        self.stage_names.append(identity.name)
        old_path = self._get_path(self.position)
        candidates = self._find_auto_files(identity, arrays) if self.settings["method"] == "auto" else None
        if candidates is None:
            old_path = self._get_path(self._find_position(identity))
            candidates = [old_path]
        return (
            path.exists()
            or any(convert_stage_file(source, path, identity, arrays) for source in candidates if source.exists())
            or not old_path.exists()
        )

    def mark_embedding_reused(self) -> None:
        """Skip the stages of one embedding: version 1 of `links` trained another fold where today's reuses one."""
        if self.version == 1 and self.stage_names:
            self.position += 1 + self.stage_names[::-1].index(self.stage_names[0])

    def _get_path(self, position: int) -> Path:
        return self.directory / f"stage-{position}.safetensors"

    def _find_position(self, identity: StageIdentity) -> int:
        is_node_gnn = self.task != "graphs" and self.settings.get("aggregate") not in (None, "relational")
        if self.version > 1 or not is_node_gnn or self.settings["featureless"]:
            return self.position
        if identity.name == "skip-gram":  # it came second, unless the GNN had no validation nodes to select inputs by
            for position in self.position, self.position + 1:
                if self._get_path(position).exists() and "inputs" in read_array_shapes(self._get_path(position)):
                    return position
            return NO_POSITION
        if identity.settings["validated"]:
            return self.position + GNN_POSITION_OFFSETS.get(identity.features, 0)
        return self.position

    def _find_auto_files(self, identity: StageIdentity, arrays: NamedArrays) -> list[Path] | None:
        """Return the files that may hold a stage of `auto`, or None if its position decides."""
        if (
            self.version == 1
            and self.task == "relations"
            and identity.settings["weight_decay"] == UNTRIED_DECODER_DECAY
        ):
            self.position -= 1
            return []
        if not self._is_unchanged(identity, arrays):
            self.has_diverged = True
            return []
        if not self.has_diverged or self.task != "classify":
            return None
        return sorted(self.directory.glob("stage-[0-9]*.safetensors"))  # the shapes identify its R-GCN

    def _is_unchanged(self, identity: StageIdentity, arrays: NamedArrays) -> bool:
        if identity.name in NUMPY_STAGE_NAMES or (self.task == "classify" and "text" in identity.features):
            return False
        if self.version == 1 and identity.name == "skip-gram":
            node_count = len(next(iter(arrays.values())))
            return self.task == "links" and identity.settings["num_walks"] == min(max(200_000 // node_count, 3), 10)
        return True


def convert_stage_file(source: Path, path: Path, identity: StageIdentity, arrays: NamedArrays) -> bool:
    """Move `source` to `path` in today's format, unless its shapes do not fit `arrays`. Return whether they fit."""
    shapes = read_array_shapes(source)
    old_names = [name for name in ARRAY_NAMES if name in shapes] or [str(index) for index in range(len(shapes))]
    if len(old_names) != len(arrays) or set(old_names) != set(shapes):
        return False
    destinations = dict(zip(old_names, arrays.values(), strict=True))
    convert = partial(prune_weights, identity) if "inputs" not in shapes else lambda table, shape: table[:, : shape[1]]
    try:
        for name, array in destinations.items():
            if convert(np.broadcast_to(False, shapes[name]), array.shape).shape != array.shape:
                return False
    except IndexError:
        return False
    progress = read_stage_file(source, destinations, convert, "facts")
    if "best_epoch" in progress:
        progress["last_improved_epoch"] = progress["best_epoch"]
    write_stage_file(path, arrays, {PROGRESS_KEYS.get(key, key): value for key, value in progress.items()})
    source.unlink()
    return True


def prune_weights(identity: StageIdentity, weights: AnyArray, shape: Shape) -> AnyArray:
    """Drop the rows of a version-1 first layer, or of its Adam moments, that today's layer of `shape` lacks."""
    if weights.shape == shape or weights.ndim != len(shape):
        return weights
    rows = identity.active_rows
    is_stacked = rows is not None and weights.ndim == 3 and shape[:2] == (1, len(rows))
    if identity.input_columns is not None:
        axis = 1 if is_stacked else int(np.argmax(np.not_equal(weights.shape, shape)))
        weights = weights.take(identity.input_columns, axis)
    return weights.reshape(1, -1, weights.shape[2])[:, rows] if is_stacked else weights
