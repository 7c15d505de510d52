"""Reading a typed graph from a TOML schema."""

import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.io.output import check_writable

SCHEMA = """
[nodes.user]
file = "data/users.csv"
separator = ";"
encoding = "latin-1"
foreign_keys = { favorite = "movie" }

[nodes.movie]
file = "data/movies.parquet"
id = "code"
features = "data/posters.npy"

[edges.rated]
file = "data/ratings.csv"
source_type = "user"
target_type = "movie"

[edges.tagged]
file = "data/tags.txt"
no-header = true
source-type = "movie"
target-type = "tag"
"""


@pytest.fixture
def path(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    (directory / "users.csv").write_text("user_id;city;plan;favorite\n1;Köln;a;2\n2;Bern;b;\n007;Bern;a;1\n", "latin-1")
    pl.DataFrame({"year": [1990, 1991], "code": [2, 1]}).write_parquet(directory / "movies.parquet")
    np.save(directory / "posters.npy", np.eye(2))
    (directory / "ratings.csv").write_text("movie_id,user_id,stars,seen\n1,1,5,10\n2,007,3,20\n1,1,4,30\n")
    (directory / "tags.txt").write_text("1 funny\n2 sad\n")
    (tmp_path / "graph.toml").write_text(SCHEMA)
    return tmp_path / "graph.toml"


def test_read_schema_applies_the_options_of_each_table(path):
    graph = nl.read(path)
    assert graph.ids.to_list() == ["user:1", "user:2", "user:007", "movie:2", "movie:1", "tag:funny", "tag:sad"]
    assert graph.to_nodes("user")["city"].to_list() == ["Köln", "Bern", "Bern"]
    np.testing.assert_array_equal(graph.get_node_store("movie").data.matrix, np.eye(2))
    assert graph.to_edges(edge_type="rated").rows() == [("1", "1"), ("007", "2"), ("1", "1")]
    assert graph.to_edges(edge_type="user.favorite").rows() == [("1", "2"), ("007", "1")]


def test_read_schema_with_column_options_applies_them_where_the_column_is(path):
    path.write_text('label = "city"\nignore = "year"\n' + SCHEMA)
    graph = nl.read(path, label="plan", time="seen", ignore="stars")
    assert graph.labeled_store.data.label.to_list() == ["a", "b", "a"]
    assert graph.get_edge_store("rated").times.tolist() == [10, 20, 30]
    assert graph.to_edges(True, "rated").columns == ["source", "target", "seen"]
    assert graph.to_nodes("movie").columns == ["id"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("separator", "seperator", r"\[nodes.user\]: 'seperator' is an unknown key. Did you mean separator"),
        ("[edges.rated]", "[edge.rated]", "'edge' is an unknown key. Did you mean edges"),
        ("[edges.rated]", "[[edges.rated]]", "needs a section of its own"),
        ('file = "data/ratings.csv"', "", r"\[edges.rated\]: the key file is missing"),
        ('id = "code"', "id = 2", r"\[nodes.movie\]: id must be a string, not 2"),
        ('id = "code"', 'id = "code"\nseparator = ";"', "`separator` has no effect on the format parquet"),
        ('{ favorite = "movie" }', '["favorite"]', "foreign_keys must map columns to node types"),
        ('{ favorite = "movie" }', '{ favorite = "film" }', "unknown node type 'film'"),
        ('id = "code"', 'id = "year"', r"ratings.csv, line 2: the target '1' \('movie_id'\) is not an id of the type"),
        ("data/tags.txt", "data/none.txt", "none.txt"),
        ("[nodes.user]", "[nodes.user", "not valid TOML"),
        (SCHEMA, "", "it lists no table"),
    ],
)
def test_read_schema_with_invalid_entry_names_the_cause(path, old, new, message):
    path.write_text(SCHEMA.replace(old, new))
    with pytest.raises(nl.InputError, match=message):
        nl.read(path)


@pytest.mark.parametrize("name", ["users.csv", "posters.npy", "../data/ratings.csv"])
def test_check_writable_with_schema_protects_its_files(path, name):
    check_writable(path.parent / "data" / "new.csv", [path])
    with pytest.raises(nl.InputError, match="would overwrite the input"):
        check_writable(path.parent / "data" / name, [path])


def test_read_schema_without_header_options_detects_each_header(tmp_path):
    (tmp_path / "edges.csv").write_text("user,movie\nann,up\nbo,up\n")
    (tmp_path / "users.csv").write_text("ann\nbo\n")
    schema = (
        '[nodes.user]\nfile = "users.csv"\n[edges.saw]\nfile = "edges.csv"\nsource_type = "user"\ntarget_type = "movie"'
    )
    (tmp_path / "graph.toml").write_text(schema)
    assert nl.read(tmp_path / "graph.toml").ids.to_list() == ["user:ann", "user:bo", "movie:up"]


def test_read_schema_with_database_reads_tables_and_views_without_keys(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript(
            "CREATE TABLE user (id, age); INSERT INTO user VALUES (1, 30), (2, 40), (3, 50);"
            "CREATE VIEW pairs AS SELECT a.id AS source, b.id AS target FROM user a JOIN user b ON a.id + 1 = b.id;"
        )
    schema = '[nodes.user]\nfile = "shop.db"\n[edges.next]\nfile = "shop.db"\ntable = "pairs"'
    (tmp_path / "graph.toml").write_text(schema)
    assert nl.read(tmp_path / "graph.toml").to_edges(edge_type="next").rows() == [(1, 2), (2, 3)]


def test_read_schema_with_empty_file_raises_unless_it_has_a_header(path):
    (path.parent / "data" / "ratings.csv").write_text("movie_id,user_id\n")
    assert nl.read(path).get_edge_store("rated").num_rows == 0
    (path.parent / "data" / "ratings.csv").write_text("")
    with pytest.raises(nl.InputError, match=r"ratings\.csv: the file is empty"):
        nl.read(path)
