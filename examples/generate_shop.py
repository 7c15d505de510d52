"""Write a small shop twice: as the tables that `shop.toml` lists, and as the database `shop.sqlite`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

DIRECTORY = Path(__file__).parent
CUSTOMER_COUNT = 120
PRODUCT_COUNT = 45
SEGMENTS = ["cooking", "hiking", "music"]
BRANDS_PER_SEGMENT = 2
DEFINITIONS = """
CREATE TABLE customer (id INTEGER PRIMARY KEY, age INTEGER, segment TEXT);
CREATE TABLE brand (id INTEGER PRIMARY KEY, founded INTEGER);
CREATE TABLE product (id INTEGER PRIMARY KEY, price REAL, brand_id INTEGER REFERENCES brand);
CREATE TABLE purchase (customer_id INTEGER REFERENCES customer, product_id INTEGER REFERENCES product, amount REAL);
"""


def create_tables(rng: np.random.Generator) -> dict[str, pl.DataFrame]:
    """A customer mostly buys the products of one segment, which is known for half of the customers."""
    segment_count = len(SEGMENTS)
    segments = rng.integers(segment_count, size=CUSTOMER_COUNT)
    brands = np.arange(PRODUCT_COUNT) % (segment_count * BRANDS_PER_SEGMENT)
    prices = rng.lognormal(3, 0.4, PRODUCT_COUNT).round(2)
    buyers = np.arange(CUSTOMER_COUNT).repeat(rng.integers(3, 9, size=CUSTOMER_COUNT))
    bought_segments = np.where(rng.random(len(buyers)) < 0.85, segments[buyers], rng.integers(3, size=len(buyers)))
    products = segment_count * rng.integers(PRODUCT_COUNT // segment_count, size=len(buyers)) + bought_segments
    known_segments = [SEGMENTS[segment] if rng.random() < 0.5 else None for segment in segments]
    columns = {
        "customer": {"age": rng.integers(18, 80, size=CUSTOMER_COUNT), "segment": known_segments},
        "brand": {"founded": rng.integers(1950, 2020, size=brands.max() + 1)},
        "product": {"price": prices, "brand_id": brands + 1},
    }
    tables = {name: pl.DataFrame(table).with_row_index("id", 1) for name, table in columns.items()}
    amounts = (prices[products] * rng.integers(1, 4, size=len(buyers))).round(2)
    return tables | {
        "purchase": pl.DataFrame({"customer_id": buyers + 1, "product_id": products + 1, "amount": amounts})
    }


def main() -> None:
    (DIRECTORY / "shop").mkdir(exist_ok=True)
    (DIRECTORY / "shop.sqlite").unlink(missing_ok=True)
    with closing(sqlite3.connect(DIRECTORY / "shop.sqlite")) as connection, connection:
        connection.executescript(DEFINITIONS)
        for name, table in create_tables(np.random.default_rng(0)).items():
            table.write_csv(DIRECTORY / "shop" / f"{name}s.csv")
            connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * table.width)})", table.rows())


if __name__ == "__main__":
    main()
