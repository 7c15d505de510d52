"""`graphs` on a table of SMILES strings: reading, scaffold folds, features, several targets and saved models."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from rdkit import Chem, DataStructs
from rdkit.Chem import Descriptors
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

import nodeloom as nl
from nodeloom.estimators import gaussian_process
from nodeloom.features import graph_kernels, molecule_features
from nodeloom.features.graph_inputs import GraphCollection
from nodeloom.features.scaffolds import hash_scaffolds
from nodeloom.graph.molecules import build_atom_and_bond_frames
from nodeloom.model_selection import ensemble

ASSAY_PATH = Path(__file__).parents[2] / "examples" / "assays.csv"
ASSAYS = pl.read_csv(ASSAY_PATH)
INVALID_ROW = 4
VALID_SMILES = ASSAYS["smiles"].filter(np.arange(len(ASSAYS)) != INVALID_ROW)
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}


def read_text(tmp_path, text, name="molecules.csv", **options):
    (tmp_path / name).write_text(text)
    return nl.read(tmp_path / name, **options)


def compute_scaffolds(smiles):
    return hash_scaffolds(GraphCollection.from_graph(nl.Graph.from_smiles(smiles))).tolist()


@pytest.fixture(scope="module")
def solubility_result():
    return nl.graphs(nl.read(ASSAY_PATH, label="solubility", ignore="toxic"), **RUN_OPTIONS)


@pytest.mark.parametrize(
    ("name", "text", "expected_ids"),
    [
        ("a.csv", "num,name,label,smiles\n3,x,1,CCO\n7,x,0,C#N\n", ["3", "7"]),
        ("a.csv", "SMILES\nCCO\nC#N\n", ["0", "1"]),
        ("a.csv", "smiles,target\nCCO,0.5\nC#N,1.5\n", ["0", "1"]),
        ("a.csv", "assay1,assay2,canonical_smiles\n0,1,CCO\n1,,C#N\n", ["0", "1"]),
        ("a.csv", "mol,CID,Class\nCCO,b1,1\nC#N,b2,0\n", ["b1", "b2"]),
        ("a.csv", '"Molecule ChEMBL ID";"Smiles"\n"CHEMBL1";"CCO"\n"CHEMBL1";"C#N"\n', ["0", "1"]),
        ("a.smi", "CCO ethyl alcohol\nC#N\tcyanide\n", ["ethyl alcohol", "cyanide"]),
        ("a.smi", "smiles name label\nCCO x 1\nC#N y 0\n", ["x", "y"]),
    ],
)
def test_read_molecule_table_layouts(tmp_path, name, text, expected_ids):
    graph = read_text(tmp_path, text, name)
    assert graph.graph_data.graph.to_list() == expected_ids
    assert graph.to_nodes()["element"].to_list() == list("CCOCN")
    assert not {"num", "name", "smiles", "Molecule ChEMBL ID"} & set(graph.graph_data.features.names)


def test_read_molecules_from_parquet_excel_native_and_frames(tmp_path):
    frame = pl.DataFrame({"id": ["a", "b"], "Smiles": ["CCO", "[Na+].[Cl-]"], "label": ["x", "y"]})
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_excel(tmp_path / "a.xlsx")
    nl.convert(tmp_path / "a.parquet", tmp_path / "a.nodeloom")
    graphs = [nl.read(tmp_path / f"a.{extension}") for extension in ("parquet", "xlsx", "nodeloom")]
    columns = frame.to_dict(as_series=False)
    for graph in [*graphs, *map(nl.Graph.from_smiles, (frame, pd.DataFrame(columns), columns))]:
        collection = GraphCollection.from_graph(graph)
        assert (graph.num_nodes, graph.num_edges) == (5, 2)
        assert list(zip(collection.names, collection.smiles, collection.data.label, strict=True)) == frame.rows()


@pytest.mark.parametrize(
    "text",
    [
        "source,target,smiles\na,b,CCO\nb,c,CC\n",
        "drug1,drug2,score,smiles\n3,4,1,CCO\n4,5,2,CC\n",
        "smiles,frowns\nfrowns,son\nson,smiles\nx,y\nz,w\nq,u\n",
    ],
)
def test_read_edge_table_that_mentions_smiles_stays_edges(tmp_path, text):
    graph = read_text(tmp_path, text)
    assert graph.graph_data is None
    assert graph.num_edges >= 2


def test_read_invalid_smiles_reports_lines_and_rdkit_is_silent(tmp_path, capfd):
    graph = read_text(tmp_path, "smiles,label\nCCO,a\nC1CC,b\n,\nCC O,a\nC(C)(C)(C)(C)C,b\nC,a\n")
    assert "line 3 ('C1CC'), line 4 (blank), line 5 ('CC O'), line 6 " in graph.account
    assert GraphCollection.from_graph(graph).data.label.to_list() == ["a", None, None, None, None, "a"]
    assert capfd.readouterr() == ("", "")


def test_read_molecules_without_rdkit_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdkit.Chem", None)
    with pytest.raises(nl.InputError, match="pip install rdkit"):
        nl.Graph.from_smiles(["CCO"])


def test_hash_scaffolds_matches_rdkit_scaffolds():
    smiles = [*VALID_SMILES, "c1ccccc1CCc1ccccc1C", "c1ccccc1CCc1ccccc1", "c1ccccc1COc1ccccc1"]
    expected = list(map(MurckoScaffoldSmiles, smiles))
    actual = compute_scaffolds(smiles)
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


def test_hash_scaffolds_forms_of_one_molecule_are_equal():
    forms = [
        ("CC(=O)O", "OC(C)=O", "[Na+].CC([O-])=O"),
        ("C[C@H](N)O", "C[C@@H](N)O"),
        ("Oc1ccccn1", "O=c1cccc[nH]1", "Cl.OC1=NC=CC=C1"),
        ("CCO", "[2H]OCC"),
        ("C",),
        ("O",),
    ]
    hashes = iter(compute_scaffolds([text for texts in forms for text in texts]))
    groups = [{next(hashes) for _ in texts} for texts in forms]
    assert all(len(group) == 1 for group in groups)
    assert len(set.union(*groups)) == len(forms)


def test_molecule_kernels_match_rdkit_and_are_positive_semidefinite():
    smiles = pl.Series(["CCO", "[Fe].O", "c1ccccc1CCN", "c1ccncc1CCO"])
    features = molecule_features.MoleculeFeaturizer.fit_transform(smiles, np.empty((4, 0), np.float32), True)[1]
    molecules = list(map(Chem.MolFromSmiles, smiles))
    expected = []
    for generator in molecule_features.create_fingerprint_generators()[3:]:
        fingerprints = list(map(generator.GetCountFingerprint, molecules))
        expected.append([DataStructs.BulkTanimotoSimilarity(each, fingerprints) for each in fingerprints])
    kernels = list(graph_kernels.iter_graph_kernels(features, features))
    np.testing.assert_allclose(kernels[0], np.mean(expected, axis=0), atol=1e-6)
    scaled = replace(features, is_scaled=True)
    scaled_kernels = list(graph_kernels.iter_graph_kernels(features, scaled))
    polar_counts = 1 + np.array(list(map(Descriptors.NOCount, molecules)))
    ratios = scaled_kernels[0].diagonal() / kernels[0].diagonal()
    np.testing.assert_allclose(ratios, polar_counts / polar_counts.mean(), atol=1e-6)
    assert all(np.linalg.eigvalsh(kernel).min() > -1e-6 for kernel in kernels + scaled_kernels)


def test_featurizer_salts_and_ions_differ_from_parent_only_in_additive_counts():
    smiles = pl.Series(["NCCc1ccccc1C(=O)O", "Cl.NCCc1ccccc1C(=O)O", "[Na+].NCCc1ccccc1C(=O)[O-]", "CCO.CCN", "CCO"])
    features = molecule_features.MoleculeFeaturizer.fit_transform(smiles, np.empty((5, 0), np.float32), True)[1]
    np.testing.assert_allclose(features.statistics[1:3], features.statistics[[0, 0]], atol=1e-4)
    assert len(np.unique(features.color_counts[0].toarray(), axis=0)) == len(smiles)
    assert np.abs(features.statistics[3] - features.statistics[4]).max() > 0.1  # a mixture keeps both parts


@pytest.mark.parametrize("isomers", [("{}[C@H](N)O", "{}[C@@H](N)O"), ("{}/C=C/F", r"{}/C=C\F")])
def test_graphs_stereoisomers_are_learned_in_any_spelling(isomers):
    chains = [prefix + "C" * length for prefix in ("", "O", "N", "Cl", "c1ccccc1") for length in (2, 3, 4)]
    smiles = [isomer.format(chain) for chain in chains for isomer in isomers]
    result = nl.graphs(nl.Graph.from_smiles({"smiles": smiles, "label": ["a", "b"] * 15}), effort="low", **RUN_OPTIONS)
    assert result.metrics["accuracy"] > 0.9
    molecules = (Chem.MolFromSmiles(isomer.format("BrCCCCC")) for isomer in isomers)
    unseen = nl.Graph.from_smiles([Chem.MolToSmiles(molecule, rootedAtAtom=7) for molecule in molecules])
    assert result.model.predict(unseen, quiet=True).table["prediction"].to_list() == ["a", "b"]
    atoms, bonds, _ = build_atom_and_bond_frames(pl.Series(smiles[:2]))
    signs = [*atoms["atom_chirality"], *bonds["bond_stereo"]]  # the input of a GNN
    assert sorted(filter(None, signs)) == [-1, 1]


def test_graphs_molecules_extra_trees_learn_and_are_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(ensemble, "fit_ensemble_weights", lambda scores, *_: [name == "extra trees" for name in scores])
    monkeypatch.setattr("nodeloom.estimators.graph_gbdt.MIN_TRAINING_GRAPHS", 0)
    labels = VALID_SMILES.str.contains("O")
    graph = nl.Graph.from_smiles({"smiles": VALID_SMILES, "label": labels})
    result = nl.graphs(graph, folds=2, **RUN_OPTIONS)
    assert "100% extra trees" in result.account
    assert result.metrics["accuracy"] > 0.85
    result.model.save(tmp_path / "model")
    predicted = nl.predict(tmp_path / "model", nl.Graph.from_smiles(VALID_SMILES[:8].to_list()), quiet=True).table
    np.testing.assert_allclose(predicted["confidence"], result.table["confidence"][:8], atol=1e-4)


def test_graphs_molecules_keeps_invalid_row_and_learns(solubility_result):
    table = solubility_result.table
    assert table["graph"].equals(ASSAYS["compound_id"])
    assert table["prediction"].is_null().arg_true().to_list() == [INVALID_ROW]
    assert solubility_result.metrics["rmse"] < 0.6 * solubility_result.metrics["baseline"]["rmse"]
    assert "scaffold split of 10 scaffolds" in solubility_result.account


def test_graphs_molecules_estimate_is_at_chance_when_labels_follow_scaffolds():
    _, scaffolds = np.unique(compute_scaffolds(VALID_SMILES), return_inverse=True)
    columns = {"smiles": VALID_SMILES, "target": np.random.default_rng(0).normal(size=10)[scaffolds]}
    metrics = nl.graphs(nl.Graph.from_smiles(columns, regression=True), **RUN_OPTIONS).metrics
    assert metrics["rmse"] > 0.7 * metrics["baseline"]["rmse"]


def test_graphs_molecules_test_labels_change_no_prediction():
    split = pl.Series("split", ["train", "train", "train", "val", "test"] * 14)
    frame = ASSAYS.select("smiles", split, target="solubility")
    changed = frame.with_columns(target=pl.when(split == "test").then(-pl.col("target")).otherwise("target"))
    first, second = (nl.graphs(nl.Graph.from_smiles(each), **RUN_OPTIONS) for each in (frame, changed))
    assert first.table.equals(second.table)
    assert first.metrics["held_out"] == "test"


def test_predict_molecules_ignores_spelling_and_other_rows(solubility_result, tmp_path):
    solubility_result.model.save(tmp_path / "model")
    smiles = [Chem.MolToSmiles(Chem.MolFromSmiles(text), rootedAtAtom=2) for text in VALID_SMILES[:3]]
    (tmp_path / "new.csv").write_text("\n".join(["canonical_smiles", *smiles]))
    model = nl.load(tmp_path / "model")
    graph = nl.read(tmp_path / "new.csv", **model.metadata.get_read_options(()))
    actual = model.predict(graph, quiet=True).table["prediction"]
    np.testing.assert_allclose(actual, solubility_result.table["prediction"][:3], atol=1e-3)


def test_predict_molecules_detects_changed_rdkit(solubility_result, monkeypatch):
    graph = nl.Graph.from_smiles(["CCO", "[Na+]"])
    expected = solubility_result.model.predict(graph, quiet=True).table
    functions = dict(Descriptors.descList)
    monkeypatch.setattr(Descriptors, "descList", [("Added", len), *reversed(functions.items())])
    assert solubility_result.model.predict(graph, quiet=True).table.equals(expected)
    monkeypatch.setattr(Descriptors, "descList", [*(functions | {"TPSA": functions["MolWt"]}).items()])
    with pytest.raises(nl.InputError, match="changes some of its features: TPSA"):
        solubility_result.model.predict(graph, quiet=True)


@pytest.mark.parametrize("min_shared_entries", [0, 10**9])
def test_graphs_molecules_several_targets_featurize_once(min_shared_entries, monkeypatch, tmp_path):
    monkeypatch.setattr(gaussian_process, "MIN_SHARED_ENTRIES", min_shared_entries)
    frame = ASSAYS.with_columns(logp=1 - pl.col("solubility"))
    monkeypatch.setattr(gaussian_process, "MAX_DIRECT_EXAMPLES", min_shared_entries)
    graph = nl.Graph.from_smiles(frame, label=["solubility", "toxic", "logp"])
    result = nl.graphs(graph, folds=3, probabilities=True, **RUN_OPTIONS)
    assert len({id(model.featurizer) for model in result.model.models}) == 1
    assert result.table["probability_yes_toxic"].is_null().arg_true().to_list() == [INVALID_ROW]
    assert np.nanmean(np.abs((result.table["prediction_logp"] - frame["logp"]).to_numpy())) < 0.3
    result.model.save(tmp_path / "model")
    predicted = nl.predict(tmp_path / "model", nl.Graph.from_smiles(frame.select("smiles")[:9]), quiet=True).table
    np.testing.assert_allclose(predicted["prediction_logp"], result.table["prediction_logp"][:9], atol=1e-4)


def test_graphs_molecules_named_gnn_uses_scaffolds_and_text_columns():
    notes = [f"measured {'warm' if row % 2 else 'cold'} in run number {row}" for row in range(len(ASSAYS))]
    graph = nl.Graph.from_smiles(ASSAYS.select("smiles", label="toxic", notes=pl.Series(notes)))
    result = nl.graphs(graph, nl.GCN(hidden=8, dimensions=4, epochs=1), folds=2, **RUN_OPTIONS)
    assert "scaffold split" in result.account
    assert result.model.encoder.graph_table_encoder.names == ["notes"]
    assert (~result.vectors.vectors.any(axis=1)).nonzero()[0].tolist() == [INVALID_ROW]


def test_gaussian_process_stratified_sample_restores_class_frequency(monkeypatch):
    monkeypatch.setattr(gaussian_process, "MAX_MOLECULE_EXAMPLES", 20)
    labels = np.arange(len(VALID_SMILES)) % 7 == 0
    monkeypatch.setattr("nodeloom.estimators.graph_gbdt.MAX_OUTPUT_COUNT", 0)
    monkeypatch.setattr("nodeloom.estimators.graph_ridge.MAX_OUTPUT_COUNT", 0)
    graph = nl.Graph.from_smiles({"smiles": VALID_SMILES, "label": labels})
    predictor = nl.graphs(graph, folds=2, **RUN_OPTIONS).model.predictor
    (member,) = predictor.base.members
    target = predictor.target_spec.build_target(graph.graph_data)
    outputs = replace(member, clip_width=1e-9).convert_residuals(np.zeros((1, 2)), target)
    assert len(member.examples) == 20
    assert target.outputs_to_estimates(outputs)[0, 1] == pytest.approx(labels.mean(), abs=1e-4)
