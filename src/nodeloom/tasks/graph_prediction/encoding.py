"""The label-independent part of `graphs`: a collection's encoded inputs, features and embeddings."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int64Array
from nodeloom.config import Auto, Method
from nodeloom.config.errors import InputError
from nodeloom.features.duplicates import hash_graphs
from nodeloom.features.graph_features import GraphFeatures, GraphFeaturizer, GraphProjection
from nodeloom.features.graph_inputs import GraphCollection, GraphInputEncoder, GraphInputs
from nodeloom.features.molecule_features import MoleculeFeaturizer
from nodeloom.features.scaffolds import hash_scaffolds
from nodeloom.features.weisfeiler_lehman import hash_rows, hash_segments, hash_splitmix64
from nodeloom.runtime.context import RunContext

Featurizer = GraphFeaturizer | MoleculeFeaturizer


@dataclass(frozen=True, eq=False)
class EncodedCollection:
    """Several targets share one. Only `auto` has a featurizer, features and a projection."""

    collection: GraphCollection  # of the first target, so its labels must not be read
    encoder: GraphInputEncoder
    inputs: GraphInputs
    featurizer: Featurizer | None = None
    features: GraphFeatures | None = None
    projection: GraphProjection | None = None

    @classmethod
    def fit(cls, collection: GraphCollection, method: Method, context: RunContext) -> Self:
        encoder = GraphInputEncoder.fit(collection)
        inputs = encoder.transform(collection, context.quiet)
        if not isinstance(method, Auto):
            return cls(collection, encoder, inputs)
        featurizer: Featurizer
        if collection.smiles is None:
            featurizer, features = GraphFeaturizer.fit_transform(inputs)
        else:
            featurizer, features = MoleculeFeaturizer.fit_transform(
                collection.smiles, inputs.graph_features, context.quiet
            )
        valid_features = features[np.flatnonzero(collection.compute_valid_mask())]
        projection = GraphProjection.fit(valid_features, method.dimensions, context.create_rng())
        return cls(collection, encoder, inputs, featurizer, features, projection)

    @classmethod
    def transform(
        cls,
        collection: GraphCollection,
        encoder: GraphInputEncoder,
        featurizer: Featurizer | None,
        projection: GraphProjection | None,
        context: RunContext,
    ) -> Self:
        """Apply the fitted parts of a model."""
        features: GraphFeatures | None
        if not isinstance(featurizer, MoleculeFeaturizer):
            inputs = encoder.transform(collection, context.quiet)
            features = None if featurizer is None else featurizer.transform(inputs)
        elif collection.smiles is None:
            raise InputError("The model was trained on SMILES strings. Give it one table with a smiles column.")
        else:
            inputs = encoder.transform(collection, context.quiet)
            features = featurizer.transform(collection.smiles, inputs.graph_features, context.quiet)
        return cls(collection, encoder, inputs, featurizer, features, projection)

    @cached_property
    def vectors(self) -> Float32Array | None:
        return None if self.projection is None or self.features is None else self.projection.transform(self.features)

    @cached_property
    def hashes(self) -> Int64Array:
        return hash_graphs(self.inputs)

    @cached_property
    def scaffolds(self) -> Int64Array | None:
        return None if self.collection.smiles is None else hash_scaffolds(self.collection)

    @cached_property
    def fingerprints(self) -> Int64Array:
        """Hash each graph's name together with its nodes, since another file may reuse the names for other graphs.

        A molecule is the same under any name, which may be only a row number.
        """
        if self.collection.smiles is not None:
            return np.asarray(self.hashes[-1])
        inputs = self.inputs
        names = np.fromiter((zlib.crc32(str(name).encode()) for name in self.collection.names), np.uint64)
        nodes = hash_rows(inputs.node_features) + hash_rows(inputs.structure_features)
        return hash_splitmix64(names + hash_segments(nodes, inputs.node_offsets)).view(np.int64)
