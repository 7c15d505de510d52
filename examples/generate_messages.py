"""Write messages.csv and later_messages.csv: colleagues who write within their teams, and often reply."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

DIRECTORY = Path(__file__).parent
PERSON_COUNT = 60
TEAM_SIZE = 10
MESSAGE_COUNT = 1000
LATER_COUNT = 100

rng = np.random.default_rng(0)
pairs = []
while len(pairs) < MESSAGE_COUNT:
    sender = rng.integers(PERSON_COUNT)
    recipient = sender // TEAM_SIZE * TEAM_SIZE + rng.integers(TEAM_SIZE)
    if rng.random() < 0.15:
        recipient = rng.integers(PERSON_COUNT)
    if len(pairs) > 3 and rng.random() < 0.45:
        recipient, sender = pairs[-rng.integers(1, 4)]
    if sender != recipient:
        pairs.append((sender, recipient))
minutes = np.cumsum(rng.integers(1, 90, MESSAGE_COUNT)).tolist()
rows = [
    (f"p{sender}", f"p{recipient}", f"{datetime(2024, 1, 1) + timedelta(minutes=minute):%Y-%m-%d %H:%M}")
    for (sender, recipient), minute in zip(pairs, minutes, strict=True)
]
messages = pl.DataFrame(rows, ["source", "target", "time"], orient="row")
messages[:-LATER_COUNT].write_csv(DIRECTORY / "messages.csv")
messages[-LATER_COUNT:].write_csv(DIRECTORY / "later_messages.csv")
