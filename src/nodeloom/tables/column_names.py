"""Patterns for conventional column names. They match a name in lower case, with only its letters and digits."""

import re
from collections.abc import Iterable
from functools import lru_cache

_SOURCE_TARGET = [
    ("source|src", "target|tgt|trg|dst|dest|destination"),
    ("from", "to"),
    ("head", "tail"),
    ("subject", "object"),
    ("origin", "dest|destination"),
    ("sender", "receiver|recipient"),
    ("start", "end"),
]
_SOURCE_TARGET.append(("|".join(pair[0] for pair in _SOURCE_TARGET), "|".join(pair[1] for pair in _SOURCE_TARGET)))

# In each list, an earlier pattern takes precedence.
ENDPOINT_PATTERNS = [
    (form.format(source), form.format(target))
    for source, target in _SOURCE_TARGET
    for form in ("{}", "(node|id)?({})(node|vertex|entity)?(id)?", "({})(node)?name")
]
WEIGHT_PATTERNS = ["weight", "weights|edgeweight|wt|w", "combinedscore", "strength", "score", "count", "value"]
RELATION_PATTERNS = ["relation", "rel|predicate|relationship|(relation|rel|edge)(type|id|name)|etype", "type"]
ID_PATTERNS = ["id", "(node|vertex)id", "nodes?|vertex|ids", "(node)?name"]
LABEL_PATTERNS = ["label", "labels|(node|class)labels?", "class(es|name|id)?", "groundtruth"]
TARGET_PATTERNS = ["target", "targets|targetvalue"]
EDGE_LABEL_PATTERNS = ["(edge|link)labels?", *LABEL_PATTERNS, "is(edge|link)|(edge|link)?exists|linked", "target|y"]
TIME_PATTERNS = [
    "timestamp|datetime",
    "time",
    "date",
    "ts|(unix|epoch)(time|timestamp)|(created|creation|occurred|sent|posted|rated)(at|on|date|time)",
    "(event|edge|transaction|trans|txn?|order|purchase|payment|invoice|review|rating)(time|date|datetime|timestamp|ts)",
]
LABEL_TIME_PATTERNS = ["label(time|timestamp|date)"]
SPLIT_PATTERNS = ["split", "splits|(data|traintest)split|split(name|type)"]
AMBIGUOUS_SPLIT_PATTERNS = ["(data|sub)?set|partition|stage|phase|fold|usage"]
SPLIT_VALUE_PATTERNS = {"train": "train(ing)?", "val": "val|valid|validat(e|ion)|dev(elopment)?", "test": "test(ing)?"}
SPLIT_SYNONYMS = {"train": "train", "val": "eval(uation)?", "test": "hold(ing)?[ _-]?out|held[ _-]?out"}
SPLIT_SUFFIX = r"([ _-]?(set|edges?|pos(itive)?s?|neg(ative)?s?))*"
SPLIT_CELL_PATTERNS = {
    name: rf"(?i)^({pattern}|{SPLIT_SYNONYMS[name]}){SPLIT_SUFFIX}$" for name, pattern in SPLIT_VALUE_PATTERNS.items()
}
MASK_PATTERNS = {f"{name} mask": [f"({pattern})mask|is{name}"] for name, pattern in SPLIT_VALUE_PATTERNS.items()}
GRAPH_PATTERNS = ["graph", "graph(id|name|index|idx)"]
# Gephi's time intervals, and STRING's alternative ids of the endpoints.
METADATA_PATTERNS = ["timeset|node[12](string|stringinternal|external)id|preferredname[ab]|ncbitaxonid"]
SHEET_PATTERNS = {
    "edges": "(edges?|links?|arcs|ties|connections|interactions|relationships|triples)(list|table)?",
    "nodes": "(nodes?|vertices|vertex|elements|entities)(list|table|attributes)?",
    "graphs": "graphs",
    "pairs": "pairs",
    "triples": "triples",
}
ROW_INDEX_PATTERNS = [r"unnamed\d+|index|level0|indexlevel\d+|row(id|index|number)"]
NODE_ROLE_PATTERNS = [*LABEL_PATTERNS, *TARGET_PATTERNS, *SPLIT_PATTERNS, *GRAPH_PATTERNS]
NON_FEATURE_PATTERNS = [*ID_PATTERNS[:2], *NODE_ROLE_PATTERNS, *ROW_INDEX_PATTERNS, *METADATA_PATTERNS]
# Users and items usually have separate id spaces.
USER_PATTERNS = [
    "(user|customer|client|buyer|member|person|student|patient|author|reader|actor|reviewer|drug)s?(id|no|nr|idx)?"
]
ITEM_PATTERNS = [
    "(item|product|movie|film|book|song|track|artist|game|video|article|paper|post|page|course|business|venue|event"
    "|group|tag|disease|protein|gene|merchant|store|shop|restaurant|hotel|album|anime|recipe|listing)s?(id|no|nr|idx)?"
    "|sku|isbn|asin"
]
# Two names of different groups are distinct kinds of entity. Those of one group may be synonyms.
ENTITY_KIND_PATTERNS = [
    f"({nouns})s?(id|no|nr|idx)?"
    for nouns in (
        "user|customer|client|buyer|member|person|student|patient|author|reader|actor|reviewer|artist|employee|doctor",
        "item|product|sku|movie|film|book|song|track|game|video|article|paper|post|page|course|anime|recipe|listing",
        "order|basket|cart|invoice|session|playlist|album",
        "business|venue|merchant|store|shop|restaurant|hotel|hospital|company|school|journal",
        "tag|genre|category|topic|keyword|skill|ingredient",
        "gene|protein",
        "drug",
        "disease",
    )
]
# Roles that two nodes of one type have in an edge. Two of the first kind are enough to recognize a header.
PARTY_PATTERNS = [
    "parent|child|follow(er|ee|ed|ing|s)|employee|manager|cit(ing|ed)|calle[re]|buyer|seller|ego|alter",
    ".*(friend|contact|neighbou?r|peer|partner|boss|supervisor|mentor|parent|child|refer|invit|related|other).*",
    "pay(er|ee)|(lend|borrow|winn|los)er|trust(or|er|ee)|rat(er|ee)|(source|target|src|dst|from|to|sender|receiver).*",
]
KEY_NAME_PATTERN = re.compile(r"(?i:[\W_](id|key))$|[a-z]I[dD]$")
INTERACTION_ATTRIBUTE_PATTERNS = ["ratings?|stars|quantity|amount|price|.*(time|timestamp|date)|year|label|split"]
NODE_NOUN_PATTERNS = ["(node|vertex|protein|gene|user|item|entity|author|person|name|.*interactor)(id)?|(string)?id"]
EDGE_ID_PATTERNS = [".*(edge|link|interaction|relationship|transaction|record|row|review|rating)(id|no|number)"]
# A type after a name, as in `weight:float` (Neo4j), `name:String(single)` (Neptune) or `user_id:token` (RecBole).
TYPE_SUFFIX = re.compile(
    r"(?i)(?<=.):(int|long|short|byte|float|double|bool|boolean|char|string|token|point|duration"
    r"|(local)?(date|time|datetime))(_seq|\[\]|\(\w+\)|\{.*\})*$"
)
# A role in place of the type, with an optional id space, as in `:START_ID(Person)` or `personId:ID`.
ROLE_SUFFIX = re.compile(r":(?P<role>ID|START_ID|END_ID|TYPE|LABEL|IGNORE)(\((?P<id_space>[^)]*)\))?(\{.*\})?$")
DATABASE_ENDPOINTS = re.compile(r":START_ID\b|^(_start|~from)$"), re.compile(r":END_ID\b|^(_end|~to)$")
# Literal cell values that programs write for a missing id.
INVALID_ID_TOKENS = ["\\N", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"]
MISSING_ID_TOKENS = [*INVALID_ID_TOKENS, "NA", "N/A", "n/a", "NULL", "null", "None", "NaN", "nan", "<NA>", "-", "?"]


@lru_cache(2**14)  # a wide table's names are matched against many patterns
def normalize_name(name: str) -> str:
    match = ROLE_SUFFIX.search(name)
    return re.sub(r"[\W_]", "", (match["role"] if match else strip_type_suffix(name)).casefold())


def strip_type_suffix(name: str) -> str:
    return TYPE_SUFFIX.sub("", name)


def get_id_space(name: str) -> str | None:
    """Return `Person` for `:START_ID(Person)`, and None if `name` declares no id space."""
    match = ROLE_SUFFIX.search(name)
    return match["id_space"] if match else None


def find_best_matches(names: Iterable[str], patterns: list[str]) -> list[int]:
    """Return the indices of the `names` that match the first of `patterns` that has a match."""
    normalized_names = [normalize_name(name) for name in names]
    for pattern in patterns:
        if matches := [index for index, name in enumerate(normalized_names) if re.fullmatch(pattern, name)]:
            return matches
    return []


def find_all_matches(names: Iterable[str], patterns: list[str]) -> list[int]:
    return find_best_matches(names, ["|".join(patterns)])


def find_database_endpoints(names: list[str]) -> tuple[list[int], list[int]] | None:
    """Return the endpoints under the names that the exports of Neo4j and Neptune reserve for them."""
    sources, targets = ([i for i, name in enumerate(names) if pattern.search(name)] for pattern in DATABASE_ENDPOINTS)
    return (sources, targets) if sources and targets else None


def find_endpoint_columns(names: list[str]) -> tuple[list[int], list[int]] | None:
    """Return the indices of names such as `source` and `target`, or `from_id` and `to_id`."""
    if endpoints := find_database_endpoints(names):  # a property may be named `source` too
        return endpoints
    if not find_best_matches(names, [source for source, _ in ENDPOINT_PATTERNS[-3:]]):  # fast path for data rows
        return None
    for source, target in ENDPOINT_PATTERNS:
        if (sources := find_best_matches(names, [source])) and (targets := find_best_matches(names, [target])):
            return sources, targets
    return None


def find_user_item_columns(names: list[str]) -> list[int]:
    """Return the indices of the only user column and the only item column, or an empty list."""
    users = find_best_matches(names, USER_PATTERNS)
    items = find_best_matches(names, ITEM_PATTERNS)
    return users + items if len(users) == len(items) == 1 else []


def are_distinct_kinds(names: list[str]) -> bool:
    """Return whether two `names` are known, distinct kinds of entity, as `user_id` and `movie_id` are."""
    match_counts = [len(find_best_matches(names, [pattern])) for pattern in ENTITY_KIND_PATTERNS]
    return match_counts.count(1) == 2 or bool(find_user_item_columns(names))


def find_column_pairs(names: list[str]) -> dict[str, tuple[int, int]]:
    """Return the indices of pairs such as `protein1` and `protein2`, or `gene_a` and `gene_b`, by their stem."""
    indices = {normalize_name(name): index for index, name in enumerate(names)}
    return {
        name[:-1]: (index, indices[name[:-1] + second])
        for name, index in indices.items()
        for first, second in ("12", "ab")
        if name.endswith(first) and name[:-1] + second in indices
    }
