"""Which old file each stage of `auto` resumes from. Real fixtures for these jobs would take megabytes."""

import json
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from nodeloom.training.checkpoint_migration import CheckpointMigration
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.stage_file import read_stage_file


def migrate_stages(directory, version, task, old_shapes, stages, array_name="0"):
    """Write an old file of each shape, and return the position that each (identity, shape) resumes from, or None."""
    for position, shape in enumerate(old_shapes, 1):
        array = np.zeros(shape, np.float32)
        text = json.dumps({"position": position})
        metadata = {"facts": text, "checksum": f"{zlib.crc32(array.tobytes(), zlib.crc32(text.encode())):08x}"}
        save_file({array_name: array}, directory / f"stage-{position}.safetensors", metadata)
    migration = CheckpointMigration(directory, version, task, {"method": "auto"})
    positions = []
    for index, (identity, shape) in enumerate(stages):
        arrays = {"weights": np.ones(shape, np.float32)}
        path = directory / f"stage-new-{index}.safetensors"
        migration.migrate(identity, arrays, path)
        positions.append(read_stage_file(path, arrays)["position"] if path.exists() else None)
    assert len(list(directory.glob("stage-[0-9]*"))) == len(old_shapes) - sum(map(bool, positions))
    return positions


def create_stage(name, shape, *features, **settings):
    return StageIdentity(name, {"validated": True, "epochs": 60} | settings, features=features), shape


@pytest.mark.parametrize(("version", "expected"), [(1, [None, None, None, 5]), (2, [1, None, None, 5])])
def test_migrate_classify_auto_resumes_only_unchanged_stages(version, expected, tmp_path):
    stages = [
        create_stage("skip-gram", 1, num_walks=10),
        create_stage("node-mlp", 2, "attributes"),
        create_stage("node-grand", 3, "attributes"),
        create_stage("node-gnn", 6, "node"),
    ]
    assert migrate_stages(tmp_path, version, "classify", [1, 2, 3, 3, 6], stages) == expected


def test_migrate_version_1_relations_auto_skips_new_candidate(tmp_path):
    stages = [create_stage("decoder", 2, weight_decay=decay) for decay in (0.05, 0.3, 0.05, 0.015)]
    assert migrate_stages(tmp_path, 1, "relations", [2, 2, 2], stages) == [1, None, 2, 3]


@pytest.mark.parametrize(("node_count", "expected"), [(50_000, 1), (1000, None)])
def test_migrate_version_1_links_auto_resumes_only_equal_walk_count(node_count, expected, tmp_path):
    stages = [create_stage("skip-gram", (node_count, 3), num_walks=4)]
    assert migrate_stages(tmp_path, 1, "links", [(node_count, 4)], stages, "inputs") == [expected]
