"""A keyword that belongs elsewhere says where."""

import pytest

import nodeloom as nl


@pytest.mark.parametrize(
    ("keywords", "hint"), [({"text_encoder": "name"}, r"nl\.read\(path, text_encoder='name'\)"), ({"p": 2}, r"\(p=2\)")]
)
def test_task_with_keyword_of_reader_or_method_names_its_owner(planted, keywords, hint):
    with pytest.raises(nl.InputError, match=hint):
        nl.classify(planted[0], **keywords)


def test_effort_keyword_sets_the_option_of_auto(planted):
    model = nl.communities(planted[0], effort="low").model
    assert model.metadata.method == nl.Auto(effort="low")


@pytest.mark.parametrize(
    ("method", "effort", "message"),
    [
        ("node2vec", "low", "does not use `effort`. It belongs to `method` auto"),
        ("auto", "max", "low or medium or high"),
    ],
)
def test_effort_with_named_method_or_unknown_level_raises(planted, method, effort, message):
    with pytest.raises(nl.InputError, match=message):
        nl.embed(planted[0], method, effort=effort)
