"""Random walks and LINE's edge samples on a GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodeloom.backends.array_types import AnyArray, Int32Array, Int64Array
from nodeloom.backends.device import launch_kernel, resolve_device, translate_out_of_memory, upload_array
from nodeloom.backends.numba.node2vec import WalkBias
from nodeloom.backends.numba.sampling import U64, AliasTable
from nodeloom.backends.triton.sampling import draw_start_nodes
from nodeloom.backends.triton.walks import generate_first_order_walks, generate_second_order_walks
from nodeloom.runtime.context import RunContext
from nodeloom.sampling.walks import WalkCorpus, WalkKeys

WALKS_PER_PROGRAM = 32  # one warp, which needs no barriers and waits for the fewest slow walks
MAX_STEPS_PER_LAUNCH = 2**24  # a walk is bound by memory latency, so it takes very many to saturate a GPU

Tensors = list[Tensor | None]


def view_as_signed(array: AnyArray) -> AnyArray:
    """Reinterpret unsigned integers as signed ones, for which torch implements every operation."""
    return array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array


def upload_optional(arrays: tuple[AnyArray, ...], device: torch.device) -> Tensors:
    """Upload `arrays`, or return None for each if the first is empty."""
    return [upload_array(view_as_signed(array), device) if len(arrays[0]) else None for array in arrays]


def upload_alias_table(table: AliasTable, device: torch.device) -> Tensors:
    weighted_arrays = upload_optional((table.thresholds, table.alias), device)
    return [upload_array(table.indptr, device), upload_array(table.items, device), *weighted_arrays]


def upload_key(key: U64, device: torch.device) -> Tensor:
    """Pass a key as a tensor: Triton infers a scalar's type from its value, and compiles once for each type."""
    return upload_array(view_as_signed(np.array([key], U64)), device)


class CudaWalkSampler:
    """In each method, `offset` is the index of the first walk in the random stream."""

    def __init__(
        self,
        alias_table: AliasTable,
        walk_length: int,
        bias: WalkBias | None,
        device: torch.device,
        state_nodes: Int32Array | None = None,
    ) -> None:
        self.walk_length = walk_length
        self.bias = bias
        self.device = device
        self.alias_table = upload_alias_table(alias_table, device)
        self.state_nodes = None if state_nodes is None else upload_array(state_nodes, device)
        if bias:
            factors = upload_array(np.array([bias.inverse_p, bias.inverse_q]), device)
            self.bias_tensors = [factors, *upload_optional((bias.weights, bias.strengths), device)]

    def sample_from_nodes(self, start_nodes: Int64Array, offset: int, keys: WalkKeys) -> Tensor:
        walks = torch.empty((len(start_nodes), self.walk_length), dtype=torch.int32, device=self.device)
        walks[:, 0] = upload_array(start_nodes.astype(np.int32), self.device)
        first_order_length = 2 if self.bias else self.walk_length
        self.launch_kernel(generate_first_order_walks, walks, self.alias_table, keys[0], offset, first_order_length)
        if self.bias:
            tensors = self.alias_table + self.bias_tensors
            self.launch_kernel(generate_second_order_walks, walks, tensors, keys[1], offset, self.bias.is_simple)
        return walks if self.state_nodes is None else self.state_nodes[walks]

    def sample_from_distribution(self, sources: Tensors, offset: int, count: int, keys: WalkKeys) -> Tensor:
        """Return first-order walks whose start nodes are drawn from the alias table `sources`."""
        walks = torch.empty((count, self.walk_length), dtype=torch.int32, device=self.device)
        self.launch_kernel(draw_start_nodes, walks, sources, keys[1], offset)
        self.launch_kernel(generate_first_order_walks, walks, self.alias_table, keys[0], offset, self.walk_length)
        return walks

    def launch_kernel(self, kernel: Any, walks: Tensor, tensors: Tensors, key: U64, offset: int, *extra: int) -> None:
        grid = (-(-len(walks) // WALKS_PER_PROGRAM),)
        arguments = (upload_key(key, self.device), offset, len(walks), self.walk_length, *extra)
        launch_kernel(kernel, grid, walks, *tensors, *arguments, LANES=WALKS_PER_PROGRAM, num_warps=1)

    def iterate_chunks(
        self, corpus: WalkCorpus, context: RunContext, chunk_size: int, start: int, stop: int
    ) -> Iterator[Tensor]:
        """Yield the walks in `range(start, stop)` of the corpus, `chunk_size` at a time."""
        launch_size = chunk_size * max(1, MAX_STEPS_PER_LAUNCH // (chunk_size * self.walk_length))
        keys = corpus.get_random_keys(context)
        for index, nodes in enumerate(corpus.iterate_start_nodes(context, launch_size, start, stop)):
            yield from torch.split(self.sample_from_nodes(nodes, start + index * launch_size, keys), chunk_size)


def iterate_walks(
    corpus: WalkCorpus, context: RunContext, count: int, out: Int32Array | None = None
) -> Iterator[Int32Array]:
    size = corpus.get_chunk_size(context)
    with translate_out_of_memory('The graph does not fit on it. Use `device="cpu"`.'):
        sampler = CudaWalkSampler(
            corpus.alias_table, corpus.walk_length, corpus.bias, resolve_device(context.device), corpus.state_nodes
        )
        for index, chunk in enumerate(sampler.iterate_chunks(corpus, context, size, 0, count)):
            walks = np.empty(chunk.shape, np.int32) if out is None else out[index * size : (index + 1) * size]
            torch.from_numpy(walks).copy_(chunk)
            yield walks
