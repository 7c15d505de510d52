import gc
import os
import secrets

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.internal.constants_ast import Constants

import nodeloom as nl
from nodeloom.distributed.connection import NO_TPU, restrict_to_loopback

# Test processes run side by side, where threads that spin while they wait would stall each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Every run draws the same examples. `derandomize` only fixes the seed: the draws also depend on the Hypothesis version,
# which pyproject.toml pins, and on literals that it collects from imported modules, which no public setting disables.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
assert hasattr(HypothesisProvider, "_local_constants"), "Hypothesis has renamed its pool of local constants"
HypothesisProvider._local_constants = Constants()


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, which would otherwise traverse them again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def planted():
    """800 nodes, enough for three threads, in 8 groups. Three edges in four stay inside a group."""
    random = np.random.default_rng(0)
    groups = np.arange(800) // 100
    sources = np.repeat(np.arange(800), 8)
    inside = groups[sources] * 100 + random.integers(100, size=len(sources))
    targets = np.where(random.random(len(sources)) < 0.75, inside, random.integers(800, size=len(sources)))
    return nl.Graph.from_edges(np.c_[sources, targets], nodes=range(800)), groups


@pytest.fixture(scope="session")
def ray_token():
    """Without one, Ray would write a token into the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


@pytest.fixture(scope="session")
def ray_address(ray_token):
    """A real cluster on loopback, of two nodes with one CPU each."""
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    with restrict_to_loopback():
        for _ in range(2):
            cluster.add_node(num_cpus=1, resources=dict(NO_TPU), include_dashboard=False)
    yield cluster.address
    cluster.shutdown()
