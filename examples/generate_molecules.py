"""Writes assays.csv and candidates.smi. The values follow from simple rules, and are no measurements."""

import csv
import random
from itertools import product
from pathlib import Path

DIRECTORY = Path(__file__).parent
# Each part has its contribution to the solubility.
CORES = {
    "c1ccccc1": -1.6,
    "c1ccncc1": -0.2,
    "c1cccs1": -1.4,
    "c1ccco1": -0.8,
    "C1CCCC1": -1.9,
    "C1CCOCC1": 0.1,
    "C1CCNC1": 0.4,
    "c1ccc2ccccc2c1": -3.1,
    "c1cncnc1": 0.5,
    "C1CC1": -1.0,
}
GROUPS = {"C": -0.5, "CCC": -1.5, "ClC": -0.9, "OC": 1.0, "NC": 1.1, "OC(=O)": 0.5, "FC(F)(F)": -1.2}
MISSING_FRACTION = 0.15


def write_examples() -> None:
    rng = random.Random(0)
    rows = []
    for index, (core, group) in enumerate(product(CORES, GROUPS)):
        solubility = round(CORES[core] + GROUPS[group] + rng.gauss(0, 0.2), 2)
        toxicity = "yes" if group in ("ClC", "FC(F)(F)") or "s" in core else "no"
        values = ["" if rng.random() < MISSING_FRACTION else value for value in (solubility, toxicity)]
        rows.append([f"M{index:03}", group + core, *values])
    rows[4][1] = rows[4][1].removesuffix("1")  # an unclosed ring
    with (DIRECTORY / "assays.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([["compound_id", "smiles", "solubility", "toxic"], *rows])
    candidates = ["OCc1ccc(C)cc1 methylbenzyl alcohol", "ClCc1nccs1 chloromethylthiazole", "CCCCCC hexane"]
    (DIRECTORY / "candidates.smi").write_text("\n".join(candidates) + "\n")


if __name__ == "__main__":
    write_examples()
