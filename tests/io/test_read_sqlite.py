"""Reading a typed graph from a SQLite database, by its declared keys."""

import sqlite3
from contextlib import closing

import pytest

import nodeloom as nl
from nodeloom.io import sqlite

PARENTS = """
CREATE TABLE users (id INTEGER PRIMARY KEY, age, boss REFERENCES Users);
CREATE TABLE items (sku TEXT PRIMARY KEY COLLATE NOCASE, photo BLOB, price REAL) WITHOUT ROWID;
INSERT INTO users VALUES (1, 30, NULL), (2, 4.5, 1), (5, NULL, '1');
INSERT INTO items VALUES ('a', x'00', 1), ('b', NULL, 2);
"""


@pytest.fixture
def create_database(tmp_path):
    def create(script):
        path = tmp_path / "a #1?%20.db"
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
        return path

    return create


@pytest.mark.parametrize(
    "definition",
    [
        "(user REFERENCES users, item REFERENCES items, stars)",
        "(user REFERENCES users, item REFERENCES items, stars, PRIMARY KEY (user, item)) WITHOUT ROWID",
        "(id INTEGER PRIMARY KEY, user, stars, item, FOREIGN KEY (item) REFERENCES items (SKU), "
        "FOREIGN KEY (user) REFERENCES users)",
    ],
)
def test_read_database_with_join_table_makes_it_an_edge_type(create_database, definition):
    rows = "INSERT INTO rated (user, item, stars) VALUES (1, 'B', 5), (5, 'a', 3);"
    graph = nl.read(create_database(f"{PARENTS} CREATE TABLE rated {definition}; {rows}"))
    assert graph.relation_names == ("rated", "users.boss")
    assert graph.to_edges(True, "rated").rows() == [(1, "b", 5), (5, "a", 3)]
    assert graph.to_edges(edge_type="users.boss").rows() == [(2, 1), (5, 1)]
    assert graph.to_nodes("users").rows() == [(1, 30), (2, 4.5), (5, None)]
    assert graph.to_nodes("items").columns == ["id", "price"]
    assert "binary columns unused: 'photo'" in graph.account


def test_read_database_with_composite_unique_and_shared_keys_resolves_them(create_database):
    graph = nl.read(
        create_database("""
        CREATE TABLE "a"" ; DROP" (x, "select", code UNIQUE, PRIMARY KEY (x, "select"));
        CREATE TABLE "b:c" (p, q, r REFERENCES "a"" ; DROP" (code), s REFERENCES "b:c" (s),
            FOREIGN KEY (p, q) REFERENCES "a"" ; DROP");
        CREATE TABLE device (uuid BLOB PRIMARY KEY);
        CREATE TABLE detail (uuid PRIMARY KEY REFERENCES device, size);
        CREATE TABLE log (device REFERENCES device);
        INSERT INTO "a"" ; DROP" VALUES ('1|2', 3, 'u'), (1, '2|3', 'v');
        INSERT INTO "b:c" VALUES (1, '2|3', 'u', 7), (1, NULL, '', 8);
        INSERT INTO device VALUES (x'0aff'); INSERT INTO detail VALUES (x'0aff', 1); INSERT INTO log VALUES (x'0aff');
        """)
    )
    assert graph.to_edges().select("source", "relation", "target").rows() == [
        ("7", "b_c.p+q", r"1|2\|3"),
        ("7", "b_c.r", r"1\|2|3"),
        ("7", "b_c.b:c", "7"),
        ("8", "b_c.b:c", "8"),
        ("0aff", "detail.device", "0aff"),
        ("1", "log.device", "0aff"),
    ]


def test_read_database_with_mixed_cells_in_several_chunks_loses_no_digit(create_database, monkeypatch):
    monkeypatch.setattr(sqlite, "CHUNK_CELL_COUNT", 1)
    path = create_database("""
        CREATE TABLE a (id PRIMARY KEY, parent REFERENCES a, note);
        INSERT INTO a VALUES (9007199254740993, NULL, 1), ('x', 9007199254740993, 'two'), (2.5, 'x', NULL);
    """)
    graph = nl.read(path)
    assert graph.to_nodes("a").rows() == [("9007199254740993", "1"), ("x", "two"), ("2.5", None)]
    assert graph.num_edges == 2


@pytest.mark.parametrize(
    ("columns", "second_item", "options", "is_node_type"),
    [
        ("label", "'a'", {}, False),
        ("label", "'a'", {"labeled_nodes": True}, True),
        ("late", "'a'", {"labeled_nodes": True, "label": "orders.late"}, True),
        ("title", "'a'", {}, True),
        ("amount", "NULL", {}, False),
    ],
)
def test_read_database_with_two_keys_and_own_id_tells_entities_from_edges(
    create_database, columns, second_item, options, is_node_type
):
    orders = f"CREATE TABLE orders (id INTEGER PRIMARY KEY, u REFERENCES users, i REFERENCES items, {columns});"
    path = create_database(f"{PARENTS} {orders} INSERT INTO orders VALUES (1, 1, 'a', 0), (2, 2, {second_item}, 1);")
    assert ("orders:2" in nl.read(path, **options).ids) == is_node_type


@pytest.mark.parametrize(("null_count", "is_node_type"), [(0, False), (1, False), (4, False), (10, True)])
def test_read_database_makes_a_node_type_only_if_a_key_is_often_null(create_database, null_count, is_node_type):
    items = ["NULL"] * null_count + ["'a'"] * (20 - null_count)
    values = ", ".join(f"({index}, 1, {item})" for index, item in enumerate(items))
    orders = "CREATE TABLE orders (id INTEGER PRIMARY KEY, u REFERENCES users, i REFERENCES items);"
    graph = nl.read(create_database(f"{PARENTS} {orders} INSERT INTO orders VALUES {values};"))
    assert ("orders:0" in graph.ids) == is_node_type
    assert is_node_type or graph.get_edge_store("orders").num_rows == 20 - null_count


def test_read_database_with_null_in_join_table_skips_the_row_with_a_note(create_database):
    script = "CREATE TABLE saw (u REFERENCES users, i REFERENCES items); INSERT INTO saw VALUES (1, NULL), (2, 'a');"
    graph = nl.read(create_database(f"{PARENTS} {script} CREATE VIEW copy AS SELECT * FROM saw;"))
    assert graph.to_edges(edge_type="saw").rows() == [(2, "a")]
    assert "1 row of 'saw' with a NULL key skipped" in graph.account
    assert "unused: 'copy'" in graph.account


def test_read_database_with_null_in_labeled_join_table_keeps_every_row(create_database):
    table = "CREATE TABLE saw (u REFERENCES users, i REFERENCES items, label);"
    rows = "INSERT INTO saw VALUES (1, NULL, 'x'), (2, 'a', 'y'), (NULL, 'b', NULL), (5, 'b', 'x');"
    graph = nl.read(create_database(f"{PARENTS} {table} {rows}"))
    expected = [("1", "(no key)"), ("2", "a"), ("(no key)", "b"), ("5", "b")]
    assert graph.to_edges(edge_type="saw").rows() == expected
    assert graph.get_edge_store("users.boss").num_rows == 2


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_read_database_changes_no_file(create_database, journal_mode):
    path = create_database(f"PRAGMA journal_mode = {journal_mode}; {PARENTS}")
    content = path.read_bytes()
    assert nl.read(path).num_edges == 2
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], content)


def test_read_database_with_open_writer_sees_its_committed_rows(create_database):
    path = create_database(f"PRAGMA journal_mode = WAL; {PARENTS}")
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript("INSERT INTO users VALUES (6, 1, 1); BEGIN; INSERT INTO users VALUES (7, 1, 1);")
        assert nl.read(path).num_edges == 3


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{PARENTS} UPDATE users SET boss = 9 WHERE id = 2;", "table 'users', row 2: the foreign key 'boss' is '9'"),
        ("CREATE TABLE a (id, b_id); CREATE TABLE b (id);", "none of the tables 'a'.* declares a foreign key"),
        ("CREATE TABLE a (b REFERENCES gone);", "table 'a': the foreign key 'b' refers to the unknown table 'gone'"),
        ("CREATE TABLE a (id); CREATE TABLE b (a REFERENCES a);", "matches no key of the table 'a'"),
        (
            "CREATE TABLE a (id PRIMARY KEY, k, p REFERENCES a (k)); INSERT INTO a VALUES (1, 0, 0), (2, 0, 0);",
            "matches several rows",
        ),
    ],
)
def test_read_database_with_invalid_keys_names_the_cause(create_database, script, message):
    with pytest.raises(nl.InputError, match=message):
        nl.read(create_database(script))


def test_read_database_with_truncated_file_raises_input_error(create_database):
    path = create_database(PARENTS)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(nl.InputError, match="Cannot read the database"):
        nl.read(path)
