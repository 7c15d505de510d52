import shutil
import subprocess
import sys
from pathlib import Path

import nodeloom

COUNT_VISITS_PROGRAM = """
import numpy as np
from nodeloom.backends.numba.walks import count_visits
counts = np.zeros(2, np.int64)
count_visits(np.array([[0, 1]], np.int32), counts)
print(counts.tolist(), sum(count_visits.stats.cache_hits.values()))
"""


def run_program(program, directory, **variables):
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=directory, env=variables, capture_output=True, text=True
    )
    return process.stdout.strip() or process.stderr


def test_kernel_cache_is_invalidated_only_by_edits_to_kernel_files(tmp_path):
    shutil.copytree(Path(nodeloom.__file__).parent, tmp_path / "nodeloom")
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert run_program(COUNT_VISITS_PROGRAM, tmp_path, **cache) == "[1, 1] 0"
    with (tmp_path / "nodeloom/backends/dispatch.py").open("a") as non_kernel_module:
        non_kernel_module.write("# edited\n")
    assert run_program(COUNT_VISITS_PROGRAM, tmp_path, **cache) == "[1, 1] 1"
    with (tmp_path / "nodeloom/backends/numba/intrinsics.py").open("a") as helper:
        helper.write("# edited\n")
    assert run_program(COUNT_VISITS_PROGRAM, tmp_path, **cache) == "[1, 1] 0"


def test_kernel_without_writable_cache_directory_runs(tmp_path):
    """A regular file occupies each cache directory's path, which blocks root too."""
    shutil.copytree(Path(nodeloom.__file__).parent, tmp_path / "nodeloom", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "nodeloom/backends/numba/__pycache__").touch()
    (tmp_path / "home").touch()
    assert [run_program(COUNT_VISITS_PROGRAM, tmp_path, HOME=str(tmp_path / "home")) for _ in range(2)] == [
        "[1, 1] 0"
    ] * 2


def test_kernel_cache_loads_without_importing_compiler(tmp_path):
    compile_program = """
import sys
print("numba.np.linalg" in sys.modules)
import numba
print(numba.njit(lambda: np.arange(4).sum())())
"""
    outputs = [
        run_program(
            COUNT_VISITS_PROGRAM + compile_program, Path(nodeloom.__file__).parents[1], NUMBA_CACHE_DIR=str(tmp_path)
        )
        for _ in "12"
    ]
    assert [output.split()[2:] for output in outputs] == [["0", "True", "6"], ["1", "False", "6"]]


def test_damaged_kernel_cache_is_rebuilt(tmp_path):
    def run_kernel():
        return run_program(COUNT_VISITS_PROGRAM, Path(nodeloom.__file__).parents[1], NUMBA_CACHE_DIR=str(tmp_path))

    assert run_kernel() == "[1, 1] 0"
    (path,) = filter(Path.is_file, tmp_path.rglob("*"))
    content = path.read_bytes()
    for damaged in b"", content[:1000] + bytes(100) + content[1100:]:
        path.write_bytes(damaged)
        assert run_kernel() == "[1, 1] 0"
    assert run_kernel() == "[1, 1] 1"


def test_disabled_jit_compiles_kernels_and_not_the_callers_functions(tmp_path):
    program = """
import numba, numpy as np
from nodeloom.backends.numba.sampling import build_alias_table
from nodeloom.backends.numba.walks import generate_first_order_walks
walks = np.zeros((1, 3), np.int32)
table = build_alias_table(np.array([0, 1, 2]), np.array([1, 0], np.int32), np.ones(2))
generate_first_order_walks(table, np.uint64(1), 0, walks, 3)
print(walks.tolist(), type(numba.njit(lambda: 0)).__name__)
"""
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    assert run_program(program, Path(nodeloom.__file__).parents[1], **variables) == "[[0, 1, 0]] function"
