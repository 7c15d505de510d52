"""Plain torch loops that `gpu_tasks.py` compares whole tasks with."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout


def create_sampled_epoch(graph, x, y, train_nodes, widths, fanouts, batch_size):
    """Return a function that trains GraphSAGE for an epoch. It samples on the device, with replacement."""
    indptr, indices = (torch.tensor(array).to(x.device) for array in (graph.indptr, graph.indices))
    layers = nn.ModuleList(nn.Linear(2 * inputs, outputs) for inputs, outputs in pairwise(widths)).to(x.device)
    optimizer = torch.optim.Adam(layers.parameters(), 0.01, fused=True)

    def train_epoch():
        for targets in train_nodes[torch.randperm(len(train_nodes), device=x.device)].split(batch_size):
            nodes = targets
            for fanout in fanouts:
                starts = indptr[nodes, None]
                offsets = torch.rand(len(nodes), fanout, device=x.device) * (indptr[nodes + 1, None] - starts)
                nodes = torch.cat([nodes, indices[(starts + offsets.long()).clamp(max=len(indices) - 1)].flatten()])
            state = x[nodes]
            for layer, fanout in zip(layers, fanouts[::-1], strict=True):
                count = len(state) // (1 + fanout)
                state = layer(torch.cat([state[:count], state[count:].view(count, fanout, -1).mean(1)], 1))
                state = state if layer is layers[-1] else dropout(state.relu(), 0.5)
            optimizer.zero_grad()
            cross_entropy(state, y[targets]).backward()
            optimizer.step()

    return train_epoch


def score_entities(table, triples, entity_count):
    """Return ComplEx's scores of all sources and of all targets, and the triples' embeddings. Relations come last."""
    rows = table[triples + triples.new_tensor([0, entity_count, 0])]
    numbers = torch.view_as_complex(rows.view(len(triples), 3, -1, 2))
    sources, relations, targets = numbers.unbind(1)
    queries = torch.view_as_real(torch.stack([relations.conj() * targets, sources * relations])).flatten(2)
    return queries @ table[:entity_count].T, numbers


def generate_complex_epochs(triples, entity_count, relation_count, dimensions, epochs):
    """Train ComplEx with a full softmax, N3 and Adagrad. Yield the table after each epoch."""
    table = (0.001 * torch.randn(entity_count + relation_count, dimensions, device=triples.device)).requires_grad_()
    optimizer = torch.optim.Adagrad([table], 0.1)
    for _ in range(epochs):
        for batch in triples[torch.randperm(len(triples), device=triples.device)].split(1024):
            scores, numbers = score_entities(table, batch, entity_count)
            loss = cross_entropy(scores.flatten(0, 1), torch.cat([batch[:, 0], batch[:, 2]]))
            optimizer.zero_grad()
            (loss + 0.05 * numbers.abs().pow(3).sum() / len(batch)).backward()
            optimizer.step()
        yield table.detach().clone()
