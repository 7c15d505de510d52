"""Write devices.csv and cables.csv: a network in which few devices fail."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

DEVICE_COUNT = 600
RACK_SIZE = 10

rng = np.random.default_rng(0)
devices = np.arange(DEVICE_COUNT)
racks = devices // RACK_SIZE
heat = rng.normal(size=racks.max() + 1)[racks]
age = rng.uniform(0, 8, DEVICE_COUNT)
table = pl.DataFrame(
    {
        "id": devices,
        "temperature": (40 + 5 * heat + rng.normal(0, 4, DEVICE_COUNT)).round(),
        "age": age.round(1),
        "failed": (rng.random(DEVICE_COUNT) < expit(2.5 * heat + 0.7 * age - 7.5)).astype(int),
        "power": (200 + 30 * heat + 5 * age + rng.normal(0, 8, DEVICE_COUNT)).round(1),
    }
)
table = table.with_columns(
    pl.when(pl.Series(rng.random(DEVICE_COUNT) < 0.8)).then(name).alias(name) for name in ("failed", "power")
)
directory = Path(__file__).parent
table.write_csv(directory / "devices.csv")
next_in_rack = racks * RACK_SIZE + (devices + 1) % RACK_SIZE
third_in_rack = racks * RACK_SIZE + (devices + 3) % RACK_SIZE
cables = pl.DataFrame({"source": np.r_[devices, devices], "target": np.r_[next_in_rack, third_in_rack]})
cables.write_csv(directory / "cables.csv")
