"""Write transactions.csv: payments between accounts, with fraud flags that are blank for the latest fifth.

A fraudulent payment tends to be large for its sender, to come from another channel than usual, to follow another
quickly, and to go to one of a few collecting accounts.
"""

from pathlib import Path

import numpy as np
import polars as pl

CHANNELS = pl.Series(["app", "web", "card"])
START_SECONDS = 1_704_067_200  # 2024-01-01
PERIOD_SECONDS = 90 * 86_400
FRAUD_FRACTION = 0.04


def generate_transactions(row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    account_count = row_count // 20
    senders = rng.integers(account_count, size=row_count)
    receivers = (senders + 1 + rng.geometric(0.15, row_count) ** 2) % account_count
    seconds = rng.integers(PERIOD_SECONDS, size=row_count)
    is_fraud = np.arange(row_count) < FRAUD_FRACTION * row_count
    for row in range(0, int(is_fraud.sum()) - 1, 2):
        senders[row + 1] = senders[row]
        seconds[row + 1] = seconds[row] + rng.exponential(3600)
    is_collected = is_fraud & (rng.random(row_count) < 0.6)
    receivers[is_collected] = rng.integers(account_count // 20, size=is_collected.sum()) * 20
    amounts = rng.lognormal(rng.normal(3.5, 1.2, account_count)[senders] + 1.2 * is_fraud, 0.6).round(2)
    is_usual = rng.random(row_count) < np.where(is_fraud, 0.4, 0.9)
    channels = np.where(is_usual, senders % len(CHANNELS), rng.integers(len(CHANNELS), size=row_count))
    columns = {
        "sender": "a" + pl.Series(senders).cast(pl.String),
        "receiver": "a" + pl.Series(receivers).cast(pl.String),
        "time": pl.from_epoch(pl.Series(START_SECONDS + seconds)).dt.strftime("%F %T"),
        "amount": amounts,
        "channel": CHANNELS.gather(channels),
        "is_fraud": is_fraud.astype(np.int8),
    }
    return pl.DataFrame(columns).sort("time", maintain_order=True)


if __name__ == "__main__":
    table = generate_transactions(1500, np.random.default_rng(0))
    table = table.with_columns(pl.when(pl.int_range(pl.len()) < 0.8 * len(table)).then("is_fraud"))
    table.write_csv(Path(__file__).with_name("transactions.csv"))
