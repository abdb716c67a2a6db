"""What SamplingParams says to people who know other libraries, and to numbers of any size."""

import dataclasses

import pytest

from optimum_gen import InputError, SamplingParams
from support.plain import Generator
from support.scripted import scripted_model


@pytest.mark.parametrize(
    ("theirs", "advice"),
    [
        ("max_tokens", "Use max_new_tokens"),
        ("stop", "Use end_strings"),
        ("n", "Use num_return_sequences"),
        ("temprature", "Did you mean 'temperature'"),
        ("mirostat", "no setting 'mirostat'.$"),
    ],
)
def test_another_librarys_keyword_gets_our_spelling(theirs, advice):
    with pytest.raises(InputError, match=advice):
        SamplingParams(**{theirs: 1})


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_a_huge_number_is_refused_by_name(name):
    for number in (10**400, -(10**5000)):
        with pytest.raises(InputError, match=name):
            SamplingParams(**{name: number})


def test_other_values_that_would_mislead_or_hang_are_refused():
    with pytest.raises(InputError, match="do_sample must be True or False"):
        SamplingParams(do_sample="false")
    with pytest.raises(InputError, match="num_return_sequences"):
        SamplingParams(do_sample=True, num_return_sequences=10**12)
    with pytest.raises(InputError, match="outside the vocabulary"):
        Generator(scripted_model({}, 8)).generate([[10**5000]])


def test_a_temperature_without_do_sample_is_reported_once(caplog):
    generator = Generator(scripted_model({}, 8))
    for settings in [{}, {"temperature": 0, "top_p": 0.9}, {"temperature": 1.5, "do_sample": True}]:
        generator.generate([[3]], SamplingParams(max_new_tokens=1, **settings))
    assert "do_sample" not in caplog.text
    for _ in range(2):
        generator.generate([[3], [4]], SamplingParams(max_new_tokens=1, temperature=1.5, top_p=0.9))
    assert caplog.text.count("without do_sample=True, so this has no effect: temperature, top_p") == 1


def test_copies_share_what_is_large_and_their_changes_are_checked():
    params = SamplingParams(choices=["a", "b"], logit_bias={"3": 1}, stop_token_ids=[4])
    copy = params.updated(seed=1, keep_tokens=["<s>"])
    assert copy == dataclasses.replace(params, seed=1, keep_tokens=["<s>"]) and params.seed is None
    assert all(getattr(copy, name) is getattr(params, name) for name in ("choices", "logit_bias", "stop_token_ids"))
    for changes in ({"seed": -1}, {"choices": [1]}, {"regex": "a"}, {"ignore_eos": True}):
        with pytest.raises(InputError, match=next(iter(changes))):
            params.updated(**changes)
