"""Descriptors and count fingerprints of molecules, computed by RDKit."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.config.errors import InputError
from nodeloom.features.graph_features import GraphFeatures
from nodeloom.graph.molecules import import_rdkit, iter_molecules
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.progress import Progress

# Quick, and mostly additive over atoms. A model stores the names, so RDKit's own list never matters.
DESCRIPTOR_NAMES = (
    *("MolWt", "HeavyAtomCount", "MolLogP", "MolMR", "TPSA", "LabuteASA", "FractionCSP3", "NumRotatableBonds"),
    *("NumHDonors", "NumHAcceptors", "NHOHCount", "NOCount", "NumHeteroatoms"),
    *("RingCount", "NumAromaticRings", "NumAliphaticRings", "NumSaturatedRings"),
    *("NumAromaticHeterocycles", "NumAliphaticHeterocycles", "NumAliphaticCarbocycles", "NumAromaticCarbocycles"),
    *("HallKierAlpha", "Kappa1", "Kappa2", "Chi0v", "Chi1v", "Chi0n", "Chi1n"),
)
CHARGE_STATISTIC_COUNT = 8
SURFACE_AREA_FUNCTIONS = ("PEOE_VSA_", "SlogP_VSA_", "SMR_VSA_")  # areas in bins of charge, logP and refractivity
FINGERPRINT_NAMES = ("atom types", "Morgan 1", "stereocenters", "Morgan 3", "feature Morgan 2", "atom pairs")
ADDITIVE_FINGERPRINT_COUNT = 3  # the first ones count groups that have effects of their own
STEREO_FINGERPRINT_INDEX = FINGERPRINT_NAMES.index("stereocenters")
MAX_COUNTERION_FRACTION = 0.5  # of the heavy atoms of the largest fragment
MAX_DESCRIPTOR_MAGNITUDE = 1e6
# Varied molecules, whose features a model stores to detect a release of RDKit that computes them differently.
REFERENCE_SMILES = (
    "CC(=O)Oc1ccccc1C(=O)[O-].[Na+]",
    "Cn1cnc2c1c(=O)[nH]c(=O)n2CC#N",
    "CCOP(=S)(OC)Oc1cc(Br)c(cc1Cl)[N+](=O)[O-]",
    "NS(=O)(=O)c1ccc(s1)C(=O)NC1CCN(CC1)C/C=C/[C@H](O)C(F)(F)F",
)


@dataclass(frozen=True, eq=False)
class MoleculeFeatures(GraphFeatures):
    """`color_counts` are the fingerprints. `statistics` are the descriptors, the surface areas, and `attributes`."""

    descriptor_roots: Float32Array  # the standardized signed square roots of the descriptors, which saturate with size
    amplitudes: Float32Array  # the root of 1 + the nitrogen and oxygen count, with a mean square of 1
    is_scaled: bool = False  # the nonlinear kernels then grow with `amplitudes`, since polar groups interact

    def __getitem__(self, rows: Any) -> Self:
        selected = super().__getitem__(rows)
        return replace(selected, descriptor_roots=self.descriptor_roots[rows], amplitudes=self.amplitudes[rows])

    def list_projected_counts(self) -> tuple[csr_array, ...]:
        return self.color_counts[:ADDITIVE_FINGERPRINT_COUNT]


@dataclass(frozen=True, eq=False)
class MoleculeFeaturizer:
    descriptor_names: tuple[str, ...]
    mean: Float32Array  # of the descriptors, the surface areas, and the roots of the descriptors
    inverse_std: Float32Array  # 0 for a constant
    count_scales: tuple[float, ...]  # of each fingerprint. They give the additive ones rows of about unit norm.
    rdkit_version: str
    reference_values: Float32Array
    reference_fingerprints: tuple[csr_array, ...]

    @classmethod
    def fit_transform(cls, smiles: pl.Series, attributes: Float32Array, quiet: bool) -> tuple[Self, MoleculeFeatures]:
        """`smiles` is null for an invalid molecule, and `attributes` are the encoded columns of the table."""
        values, fingerprints = compute_raw_features(smiles, DESCRIPTOR_NAMES, quiet)
        valid_values = append_roots(values[smiles.is_not_null().to_numpy()], DESCRIPTOR_NAMES)
        std = valid_values.std(0, np.float64)
        inverse_std = np.where(std > 1e-4, 1 / std.clip(1e-4), 0).astype(np.float32)
        mean = valid_values.mean(0, np.float64).astype(np.float32)
        reference = compute_raw_features(pl.Series(REFERENCE_SMILES), DESCRIPTOR_NAMES, quiet=True)
        scales = list(map(compute_count_scale, fingerprints))
        scales[ADDITIVE_FINGERPRINT_COUNT:] = [1.0] * (len(scales) - ADDITIVE_FINGERPRINT_COUNT)
        featurizer = cls(DESCRIPTOR_NAMES, mean, inverse_std, tuple(scales), get_rdkit_version(), *reference)
        return featurizer, featurizer.standardize_features(values, fingerprints, attributes)

    def transform(self, smiles: pl.Series, attributes: Float32Array, quiet: bool) -> MoleculeFeatures:
        self.check_rdkit()
        return self.standardize_features(*compute_raw_features(smiles, self.descriptor_names, quiet), attributes)

    def standardize_features(
        self, values: Float32Array, fingerprints: tuple[csr_array, ...], attributes: Float32Array
    ) -> MoleculeFeatures:
        standardized = (append_roots(values, self.descriptor_names) - self.mean) * self.inverse_std
        statistics, roots = np.hsplit(standardized, [values.shape[1]])
        scaled = tuple(
            counts * np.float32(scale) for counts, scale in zip(fingerprints, self.count_scales, strict=True)
        )
        polar_index = self.descriptor_names.index("NOCount")
        amplitudes = np.sqrt((1 + values[:, polar_index]) / (1 + self.mean[polar_index]))
        return MoleculeFeatures(np.hstack([statistics, attributes]), scaled, attributes, roots.copy(), amplitudes)

    def check_rdkit(self) -> None:
        """Raise `InputError` unless the installed RDKit computes the features that the model was trained on."""
        available_names = dict(import_rdkit("Chem.Descriptors").descList)
        changed = [name for name in self.descriptor_names if name not in available_names]
        if not changed:
            values, fingerprints = compute_raw_features(pl.Series(REFERENCE_SMILES), self.descriptor_names, quiet=True)
            changed = ["surface areas"]
            if values.shape == self.reference_values.shape:
                names = [*self.descriptor_names, *["partial charges"] * CHARGE_STATISTIC_COUNT]
                is_equal = np.isclose(values, self.reference_values, rtol=1e-3, atol=1e-3).all(axis=0)
                changed = [names[i] if i < len(names) else "surface areas" for i in np.flatnonzero(~is_equal)]
            pairs = zip(FINGERPRINT_NAMES, fingerprints, self.reference_fingerprints, strict=True)
            changed += [name for name, actual, expected in pairs if (actual != expected).nnz]
        if changed:
            raise InputError(
                f"The model was trained with RDKit {self.rdkit_version}, and RDKit {get_rdkit_version()} "
                f"lacks or changes some of its features: {format_name_list([*dict.fromkeys(changed)])}. "
                f"Train it again, or run: pip install rdkit=={self.rdkit_version}"
            )


def get_rdkit_version() -> str:
    return str(import_rdkit("rdBase").rdkitVersion)


def compute_count_scale(counts: csr_array) -> float:
    """Return the factor that gives the nonempty rows of `counts` a mean squared norm of about 1."""
    return float(np.sqrt((np.count_nonzero(np.diff(counts.indptr)) + 1) / (counts.data @ counts.data + 1)))


def append_roots(values: Float32Array, descriptor_names: tuple[str, ...]) -> Float32Array:
    descriptors = values[:, : len(descriptor_names) + CHARGE_STATISTIC_COUNT]
    return np.hstack([values, np.sign(descriptors) * np.sqrt(np.abs(descriptors))])


def create_fingerprint_generators() -> list[Any]:
    """Return one for each of `FINGERPRINT_NAMES`. Folding to a fixed size needs no vocabulary."""
    module = import_rdkit("Chem.rdFingerprintGenerator")
    return [
        module.GetMorganGenerator(0, fpSize=1024),
        module.GetMorganGenerator(1, fpSize=2048),
        module.GetMorganGenerator(3, fpSize=2048, includeChirality=True, includeRedundantEnvironments=True),
        module.GetMorganGenerator(3, fpSize=4096),
        module.GetMorganGenerator(2, fpSize=2048, atomInvariantsGenerator=module.GetMorganFeatureAtomInvGen()),
        module.GetAtomPairGenerator(fpSize=4096),
    ]


def compute_raw_features(
    smiles: pl.Series, descriptor_names: tuple[str, ...], quiet: bool
) -> tuple[Float32Array, tuple[csr_array, ...]]:
    """Return the descriptors and surface areas, and the fingerprints. A null string has zeros.

    Only the additive fingerprints see counterions and protonation states.
    """
    functions = list(map(dict(import_rdkit("Chem.Descriptors").descList).__getitem__, descriptor_names))
    area_functions = [getattr(import_rdkit("Chem.rdMolDescriptors"), name) for name in SURFACE_AREA_FUNCTIONS]
    generators = create_fingerprint_generators()
    empty_molecule = import_rdkit("Chem").MolFromSmiles("")
    rows = []
    fingerprints: list[list[tuple[AnyArray, AnyArray]]] = [[] for _ in generators]
    with Progress("descriptors", len(smiles), "molecules", quiet) as progress:
        for parsed, text in zip(iter_molecules(smiles), smiles.fill_null(""), strict=True):
            molecule = empty_molecule if parsed is None else parsed
            parent = build_parent_molecule(molecule) if "." in text or "+" in text or "-" in text else molecule
            values = [*(function(parent) for function in functions), *summarize_charges(parent)]
            rows.append(np.array(values + [area for function in area_functions for area in function(parent)]))
            for index, generator in enumerate(generators):
                if index != STEREO_FINGERPRINT_INDEX:
                    source = molecule if index < ADDITIVE_FINGERPRINT_COUNT else parent
                    counts = generator.GetCountFingerprintAsNumPy(source)
                elif centers := list_stereocenters(molecule, text):
                    counts = generator.GetCountFingerprintAsNumPy(molecule, fromAtoms=centers)
                else:
                    counts = np.empty(0, np.uint32)
                columns = (counts != 0).nonzero()[0].astype(np.int32)
                fingerprints[index].append((columns, counts[columns]))
            progress.advance(1)
    # Rounded, so that a tree cannot split on the noise of the atom order.
    matrix = np.nan_to_num(rows).clip(-MAX_DESCRIPTOR_MAGNITUDE, MAX_DESCRIPTOR_MAGNITUDE).round(5)
    sizes = (generator.GetOptions().fpSize for generator in generators)
    return matrix.astype(np.float32), tuple(map(stack_sparse_rows, fingerprints, sizes))


def build_parent_molecule(molecule: Any) -> Any:
    """Return `molecule` without its small fragments, and with hydrogens added or removed to cancel its charges."""
    chem = import_rdkit("Chem")
    fragments = chem.GetMolFrags(molecule, asMols=True)
    min_size = MAX_COUNTERION_FRACTION * max((fragment.GetNumHeavyAtoms() for fragment in fragments), default=0)
    kept = [fragment for fragment in fragments if fragment.GetNumHeavyAtoms() >= min_size]
    parent = reduce(chem.CombineMols, kept) if len(kept) < len(fragments) else molecule
    parent = import_rdkit("Chem.MolStandardize.rdMolStandardize").Uncharger().uncharge(parent)
    return molecule if chem.SanitizeMol(parent, catchErrors=True) else parent


def list_stereocenters(molecule: Any, smiles: str) -> list[int]:
    """Return the atoms that `smiles` gives a configuration: chiral ones, and the ends of E and Z double bonds."""
    centers = []
    if "@" in smiles:
        atoms = map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))
        centers += [atom.GetIdx() for atom in atoms if atom.GetChiralTag()]
    if "/" in smiles or "\\" in smiles:
        for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
            if bond.GetStereo():
                centers += bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
    return sorted(set(centers))


def stack_sparse_rows(rows: list[tuple[AnyArray, AnyArray]], width: int) -> csr_array:
    columns, counts = zip(*rows, strict=True)
    indptr = np.cumsum([0, *map(len, columns)], dtype=np.int32)
    return csr_array((np.concatenate(counts).astype(np.float32), np.concatenate(columns), indptr), (len(rows), width))


def summarize_charges(molecule: Any) -> list[float]:
    """Return extremes and sums of the Gasteiger charges. Those that are undefined, as around a metal, count as 0."""
    import_rdkit("Chem.rdPartialCharges").ComputeGasteigerCharges(molecule)
    rows = [
        (atom.GetDoubleProp("_GasteigerCharge"), atom.GetDoubleProp("_GasteigerHCharge"), atom.GetTotalNumHs())
        for atom in map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))
    ]
    values = np.array(rows or [(0, 0, 0)], float)
    charges, hydrogen_sums, hydrogen_counts = np.where(np.abs(values) <= 4, values, 0).T
    hydrogen_charges = hydrogen_sums / np.maximum(hydrogen_counts, 1)
    groups = charges + hydrogen_sums
    extremes = charges.max(), charges.min(), hydrogen_charges.max()
    squares = charges @ charges, charges @ np.minimum(charges, 0), hydrogen_sums @ hydrogen_charges, groups @ groups
    return [*extremes, np.abs(charges).sum(), *squares]
