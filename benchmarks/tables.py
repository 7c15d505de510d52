"""Time, peak memory and AUC of `classify` and `classify-edges` on a generated shop database of any size.

    python benchmarks/tables.py classify 100000 1000000 10000000
    python benchmarks/tables.py classify-time 1000000 --joins
    python benchmarks/tables.py classify-edges 1000000
    python benchmarks/tables.py classify-edges-untimed 1000000

The size is the number of orders. There are a tenth as many customers, and a hundredth as many products. A fifth of the
labels is withheld for the score. `--joins` also scores a script of joins and LightGBM.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from common import ENVIRONMENT, print_row
from scipy.special import expit
from sklearn.metrics import roc_auc_score

DAY_COUNT = 730
CATEGORY_COUNT = 12
CHANNELS = pl.Series(["web", "app", "shop", "phone"])
NODE_SCHEMA = """
[nodes.customer]
file = "customers.csv"

[nodes.product]
file = "products.csv"
"""
ORDERS_AS_NODES = """
[nodes.order]
file = "orders.csv"
foreign_keys = { customer_id = "customer", product_id = "product" }
"""
ORDERS_AS_EDGES = """
[edges.order]
file = "orders.csv"
source = "customer_id"
target = "product_id"
source_type = "customer"
target_type = "product"
"""


def generate_tables(order_count, rng):
    """Return customers, products, orders, and each product's quality, which is in no table."""
    customer_count = order_count // 10
    product_count = order_count // 100
    customers = pl.DataFrame({"id": np.arange(customer_count), "age": rng.integers(18, 80, customer_count)})
    customers = customers.with_columns(region=pl.format("r{}", pl.Series(rng.integers(8, size=customer_count))))
    products = pl.DataFrame({"id": np.arange(product_count), "price": rng.lognormal(3, 1, product_count).round(2)})
    products = products.with_columns(
        category=pl.format("c{}", pl.Series(rng.integers(CATEGORY_COUNT, size=product_count)))
    )
    activity = rng.lognormal(0, 0.8, customer_count)
    orders = pl.DataFrame(
        {
            "id": np.arange(order_count),
            "customer_id": rng.choice(customer_count, order_count, p=activity / activity.sum()),
            "product_id": (product_count * rng.random(order_count) ** 2).astype(int),
            "date": pl.Series(19_000 + rng.integers(DAY_COUNT, size=order_count)).cast(pl.Date),
            "quantity": rng.geometric(0.6, order_count),
            "channel": CHANNELS.gather(rng.integers(len(CHANNELS), size=order_count)),
        }
    )
    return customers, products, orders, rng.normal(size=product_count)


def join_past_orders(customers, products, orders):
    """Return the orders with their product's columns, and their age in days at the customer's label time."""
    joined = orders.join(products, left_on="product_id", right_on="id")
    cutoff = pl.lit(19_000 + DAY_COUNT)
    if "label_time" in customers:
        joined = joined.join(customers.select("label_time", customer_id="id"), on="customer_id")
        cutoff = pl.col("label_time").cast(pl.Int32)
    return joined.with_columns(days=cutoff - pl.col("date").cast(pl.Int32)).filter(pl.col("days") > 0)


def aggregate_by_customer(customers, past_orders, **statistics):
    table = past_orders.group_by(id="customer_id").agg(**statistics)
    return customers.select("id").join(table, on="id", how="left", maintain_order="left").drop("id")


def draw_customer_labels(customers, products, orders, quality, rng):
    """Churn depends on recency, spending, one category's share, and the hidden quality of the products bought."""
    terms = aggregate_by_customer(
        customers,
        join_past_orders(customers, products.with_columns(quality=quality), orders),
        recency=pl.col("days").min().log1p(),
        spending=-(pl.col("price") * pl.col("quantity")).sum().log1p(),
        category=(pl.col("category") == "c0").mean(),
        quality=-pl.col("quality").mean(),
    )
    logits = terms.select(pl.sum_horizontal((pl.all() - pl.all().mean()) / pl.all().std())).to_series().to_numpy()
    return rng.random(len(customers)) < expit(logits + (customers["age"].to_numpy() < 30) - 1.5)


def draw_order_labels(customers, orders, quality, rng):
    """A return depends on the product's hidden quality, the customer's hidden habit, the quantity and the channel."""
    habits = rng.normal(size=len(customers))
    logits = habits[orders["customer_id"]] - quality[orders["product_id"]] + np.log(orders["quantity"].to_numpy())
    return rng.random(len(orders)) < expit(logits + (orders["channel"] == "phone").to_numpy() - 3)


def score_joins(customers, products, orders, labels, is_hidden):
    import lightgbm

    spending = pl.col("price") * pl.col("quantity")
    values = {"days": pl.col("days"), "price": pl.col("price"), "quantity": pl.col("quantity"), "spending": spending}
    statistics = {
        f"{reducer}_{name}": getattr(value, reducer)()
        for name, value in values.items()
        for reducer in ("sum", "mean", "min", "max")
    }
    statistics |= {f"c{index}": (pl.col("category") == f"c{index}").mean() for index in range(CATEGORY_COUNT)}
    table = aggregate_by_customer(
        customers, join_past_orders(customers, products, orders), count=pl.len(), **statistics
    )
    features = np.c_[table.to_numpy(), customers["age"], customers["region"].rank("dense")]
    model = lightgbm.LGBMClassifier(n_estimators=200, learning_rate=0.05, verbose=-1, n_jobs=2)
    model.fit(features[~is_hidden], labels[~is_hidden])
    return roc_auc_score(labels[is_hidden], model.predict_proba(features[is_hidden])[:, 1])


def write_database(task, order_count, directory, has_joins):
    """Write the tables and their schema. Return the labels, the mask of the withheld ones, and any AUC of the joins."""
    rng = np.random.default_rng(0)
    customers, products, orders, quality = generate_tables(order_count, rng)
    if task.startswith("classify-edges"):
        labels = draw_order_labels(customers, orders, quality, rng)
        is_hidden = orders["date"].cast(pl.Int32).to_numpy() >= 19_000 + 0.8 * DAY_COUNT
    else:
        ranks = rng.random(len(customers))
        is_hidden = ranks >= 0.8
        if task == "classify-time":
            customers = customers.with_columns(
                label_time=pl.Series(19_000 + (1 + ranks) * DAY_COUNT // 2).cast(pl.Date)
            )
        labels = draw_customer_labels(customers, products, orders, quality, rng)
    joins_auc = score_joins(customers, products, orders, labels, is_hidden) if has_joins else None
    column = pl.Series("label", labels.astype(np.int8)).scatter(np.flatnonzero(is_hidden), None)
    if task.startswith("classify-edges"):
        orders = orders.drop("id", *(["date"] if task.endswith("-untimed") else [])).with_columns(column)
    else:
        customers = customers.with_columns(column)
    for name, table in ("customers", customers), ("products", products), ("orders", orders):
        table.write_csv(directory / f"{name}.csv")
    (directory / "shop.toml").write_text(
        NODE_SCHEMA + (ORDERS_AS_EDGES if task.startswith("classify-edges") else ORDERS_AS_NODES)
    )
    return labels, is_hidden, joins_auc


def measure_task(task, order_count, directory, has_joins):
    # A child starts from its parent's peak memory, so the tables are generated in another process.
    with get_context("spawn").Pool(1) as pool:
        labels, is_hidden, joins_auc = pool.apply(write_database, (task, order_count, directory, has_joins))
    output = directory / "predictions.csv"
    arguments = [
        task.removesuffix("-time").removesuffix("-untimed"),
        directory / "shop.toml",
        "--probabilities",
        "--seed",
        "0",
        "-o",
        output,
    ]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "nodeloom", *arguments], env=ENVIRONMENT, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{task} failed with the wait status {status}")
    auc = roc_auc_score(labels[is_hidden], pl.read_csv(output, columns=["probability_1"]).to_numpy()[is_hidden, 0])
    times = f"{seconds:.0f} s", f"{usage.ru_utime + usage.ru_stime:.0f} s"
    joins = "" if joins_auc is None else f"{joins_auc:.3f}"
    print_row(task, f"{order_count:,}", *times, f"{usage.ru_maxrss / 2**20:.2f} GB", f"{auc:.3f}", joins)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["classify", "classify-time", "classify-edges", "classify-edges-untimed"])
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--joins", action="store_true")
    parser.add_argument("--directory", type=Path, help="keep the tables here")
    arguments = parser.parse_args()
    print_row("task", "rows", "wall time", "CPU time", "peak memory", "AUC", "AUC of joins")
    print_row(*["---"] * 7)
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = arguments.directory or Path(temporary_directory)
            measure_task(arguments.task, size, directory, arguments.joins and "edges" not in arguments.task)


if __name__ == "__main__":
    main()
