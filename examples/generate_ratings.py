"""Write ratings.csv and films.csv: viewers who favor a genre, and often watch a film's sequel next."""

from pathlib import Path

import numpy as np
import polars as pl

GENRES = ["comedy", "drama", "fantasy", "horror", "romance", "western"]
FILMS_PER_GENRE = 30
UNRELEASED_PER_GENRE = 1
USER_COUNT = 200
DAY_COUNT = 365

rng = np.random.default_rng(0)
film_genres = np.arange(len(GENRES)).repeat(FILMS_PER_GENRE)
popularities = rng.lognormal(0, 0.8, len(film_genres))
rows = []
for user in range(USER_COUNT):
    genre = rng.integers(len(GENRES))
    weights = popularities * np.where(film_genres == genre, 12, 1)
    film = -1
    for day in np.sort(rng.choice(DAY_COUNT, rng.integers(6, 18), replace=False)):
        has_sequel = film >= 0 and film % 3 < 2 and weights[film + 1] > 0
        film = film + 1 if has_sequel and rng.random() < 0.4 else rng.choice(len(weights), p=weights / weights.sum())
        weights[film] = 0
        rating = np.clip(round(rng.normal(4.2 if film_genres[film] == genre else 3, 0.9)), 1, 5)
        rows.append((f"u{user}", f"f{film}", int(rating), str(np.datetime64("2024-01-01") + day)))

directory = Path(__file__).parent
ratings = pl.DataFrame(rows, ["user_id", "item_id", "rating", "date"], orient="row")
ratings.sort("date", maintain_order=True).write_csv(directory / "ratings.csv")
genres = [GENRES[genre] for genre in film_genres] + GENRES * UNRELEASED_PER_GENRE
pl.DataFrame({"id": [f"f{film}" for film in range(len(genres))], "genre": genres}).write_csv(directory / "films.csv")
