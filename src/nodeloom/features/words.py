"""Splitting text of any language into terms, and distinguishing text from identifiers and names."""

import re
from collections.abc import Collection

import polars as pl

# Scripts without spaces between words, and Hangul, whose words carry their particles.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
UNSPACED_CHARACTER_PATTERN = rf"[{UNSPACED_SCRIPTS}&&\p{{L}}]\p{{M}}*"
SPACED_WORD_PATTERN = rf"[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED_SCRIPTS}\x{{FE0F}}]+"
WORD_PATTERN = rf"(?:{UNSPACED_CHARACTER_PATTERN})+|{SPACED_WORD_PATTERN}|\p{{Extended_Pictographic}}"

# What counts as a word of prose: two unspaced characters, or letters that no digit adjoins.
PROSE_WORD_PATTERN = rf"(?:{UNSPACED_CHARACTER_PATTERN}){{2}}|\b[\p{{L}}\p{{M}}--{UNSPACED_SCRIPTS}]{{2,}}\b"
# A URL, a path, or any other string without whitespace in a script that has spaces.
IDENTIFIER_PATTERN = rf"^(\w+://\S*|www\.\S*|/\S*|[^\s{UNSPACED_SCRIPTS}]*)$"
EMAIL_PATTERN = r"^([^@<]*<)?[^\s@]+@[^\s@]+\.[^\s@]+$"
PROPER_NAME_PATTERN = r"^(\p{Lu}[\p{L}\p{M}.'\u2019,-]*( (d[aeiou]|del|de[nr]|dos|v[ao]n|la|le|bin|al|y))*( |$)){1,4}$"
NAME_COLUMN_PATTERN = re.compile(
    r"(?i)((full|first|last|given|family|sur|nick|user|screen|display|person|customer|author|contact)[\W_]?)?name"
    r"|author|user|person|customer|姓名|氏名|名前|이름"
)
TEXT_COLUMN_PATTERN = re.compile(
    r"(?i)title|text|desc|subject|headline|summary|abstract|comment|review|message|memo|query|keyword|product|topic"
)
MAX_NAME_WORDS = 3  # on average
MIN_TEXT_WORDS = 1.2  # on average
DETECTION_SAMPLE_SIZE = 1000
DETECTION_PREFIX_LENGTH = 500


def normalize_text(texts: pl.Series) -> pl.Series:
    return texts.str.normalize("NFKC").str.to_lowercase()


def extract_terms(texts: pl.Series, stem_length: int = 0) -> pl.DataFrame:
    """Return a `row` and a `term` for each word, or in an unspaced script for each character and adjacent pair.

    A word of at least `stem_length` letters also gives that prefix, as in `netwo*`, which its inflections share.
    """
    words = _explode_matches(normalize_text(texts).to_frame("term").with_row_index("row"), WORD_PATTERN)
    is_unspaced = words["term"].str.contains(f"^[{UNSPACED_SCRIPTS}]")
    terms = words.filter(~is_unspaced)
    if stem_length:
        stems = terms.with_columns(pl.col("term").str.extract(rf"^([\p{{L}}\p{{M}}]{{{stem_length}}})") + "*")
        terms = pl.concat([terms, stems.drop_nulls()])
    if not is_unspaced.any():
        return terms
    characters = _explode_matches(words.filter(is_unspaced).with_row_index("run"), UNSPACED_CHARACTER_PATTERN)
    pairs = characters.with_columns(pl.col("term") + pl.col("term").shift(-1))
    pairs = pairs.filter(pl.col("run") == pl.col("run").shift(-1))
    return pl.concat([terms, characters.drop("run"), pairs.drop("run")])


def _explode_matches(frame: pl.DataFrame, pattern: str) -> pl.DataFrame:
    return frame.with_columns(pl.col("term").str.extract_all(pattern)).explode("term").drop_nulls()


def count_mean_words(texts: pl.Series) -> float:
    """Return the mean number of prose words in a sample of `texts`, or 0 if most are ids, URLs or email addresses."""
    sample = _sample_texts(texts)
    is_identifier = sample.str.contains(IDENTIFIER_PATTERN) | sample.str.contains(EMAIL_PATTERN)
    if is_identifier.sum() >= 0.8 * len(sample):
        return 0.0
    return float(sample.str.count_matches(PROSE_WORD_PATTERN).sum() / len(sample))


def is_free_text(texts: pl.Series) -> bool:
    """Return whether `texts` are phrases or sentences. The column's name decides between short titles and names."""
    word_count = count_mean_words(texts)
    if word_count < MIN_TEXT_WORDS:
        return False
    if TEXT_COLUMN_PATTERN.search(texts.name):
        return True
    if word_count <= MAX_NAME_WORDS and NAME_COLUMN_PATTERN.fullmatch(texts.name):
        return False
    sample = _sample_texts(texts)
    return word_count > MAX_NAME_WORDS + 0.5 or sample.str.contains(PROPER_NAME_PATTERN).sum() < 0.8 * len(sample)


def _sample_texts(texts: pl.Series) -> pl.Series:
    texts = texts.drop_nulls()
    return texts.gather_every(1 + len(texts) // DETECTION_SAMPLE_SIZE).str.head(DETECTION_PREFIX_LENGTH)


def list_words(text: str) -> list[str]:
    """Return the distinct normalized words of `text`. In an unspaced script, they are pairs of characters."""
    terms = extract_terms(pl.Series([text]))["term"].unique(maintain_order=True)
    is_character = terms.str.contains(f"^{UNSPACED_CHARACTER_PATTERN}$")
    return terms.filter(~is_character).to_list() or terms.to_list()


def remove_words(text: str, words: Collection[str]) -> str:
    """Return `text` with a space for each occurrence of `words`, which `list_words` returned."""
    pieces = pl.Series([text]).str.normalize("NFKC").str.extract_all(f"{WORD_PATTERN}|(?s).")[0]
    pieces = pieces.set(pieces.str.to_lowercase().is_in(list(words)), " ")
    candidates = pl.Series(list(words), dtype=pl.String)
    remainder = "".join(pieces)
    for pair in candidates.filter(candidates.str.contains(f"^[{UNSPACED_SCRIPTS}]")):
        remainder = remainder.replace(pair, " ")
    return remainder
