"""Write accounts.csv and payments.csv: accounts that leave when their payments fail, with the date of each label."""

from pathlib import Path

import numpy as np
import polars as pl

DIRECTORY = Path(__file__).parent
ACCOUNT_COUNT = 150
PAYMENT_COUNT = 1500
FIRST_DAY = 19_723  # 2024-01-01

rng = np.random.default_rng(0)
names = pl.Series([f"account_{index}" for index in range(ACCOUNT_COUNT)])
leaves = rng.random(ACCOUNT_COUNT) < 0.35
label_days = FIRST_DAY + 120 + np.arange(ACCOUNT_COUNT) // 25 * 30
payers = rng.integers(ACCOUNT_COUNT, size=PAYMENT_COUNT)
days = np.sort(FIRST_DAY + rng.integers(300, size=PAYMENT_COUNT))
payments = pl.DataFrame(
    {
        "source": names.gather(payers),
        "target": names.gather((payers + rng.integers(1, ACCOUNT_COUNT, PAYMENT_COUNT)) % ACCOUNT_COUNT),
        "date": pl.Series(days).cast(pl.Date),
        "amount": rng.lognormal(3, 1, PAYMENT_COUNT).round(2),
        "status": np.where(rng.random(PAYMENT_COUNT) < np.where(leaves[payers], 0.5, 0.05), "failed", "paid"),
    }
)
# An account that leaves makes no later payment, which gives its label away to a model that ignores the dates.
payments.filter(~leaves[payers] | (days < label_days[payers])).write_csv(DIRECTORY / "payments.csv")
labels = pl.Series(np.where(leaves, "leaves", "stays")).scatter(np.arange(125, ACCOUNT_COUNT), None)
accounts = pl.DataFrame({"id": names, "as_of": pl.Series(label_days).cast(pl.Date), "label": labels})
accounts.write_csv(DIRECTORY / "accounts.csv")
