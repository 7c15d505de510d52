"""Write `papers.csv` and `citations.csv`: invented titles in three fields, which mostly cite their own."""

import numpy as np
from generate import write_table

FIELD_WORDS = {
    "astronomy": "galaxy orbit comet telescope nebula pulsar eclipse quasar",
    "biology": "protein enzyme genome bacteria neuron embryo virus membrane",
    "economics": "inflation market tariff wage credit auction pension monopoly",
}
OPENINGS = ["A survey of", "New evidence on", "Measuring", "A simple model of", "Rethinking", "Notes on"]
PAPER_COUNT = 90


def generate_papers(rng):
    """A third have no label, and a tenth no title."""
    fields = rng.choice(list(FIELD_WORDS), PAPER_COUNT)
    all_words = " ".join(FIELD_WORDS.values()).split()
    papers = []
    citations = set()
    for index, field in enumerate(fields):
        first, second = rng.choice(FIELD_WORDS[field].split(), 2, replace=False)
        title = f"{rng.choice(OPENINGS)} {first} and {second} with {rng.choice(all_words)} data"
        year = rng.integers(1995, 2025)
        papers.append([f"p{index}", field if index % 3 else None, year, None if index % 10 == 9 else title])
        for _ in range(2):
            cited = rng.choice(np.flatnonzero((fields == field) | (rng.random() < 0.3)))
            citations |= {(f"p{index}", f"p{cited}")} if cited != index else set()
    write_table("papers.csv", "id label year title", papers)
    write_table("citations.csv", "source target", sorted(citations))


if __name__ == "__main__":
    generate_papers(np.random.default_rng(0))
