"""The rules that keep `make test` short."""

import subprocess

import pytest
from standin.child import Launch

from support.checker import check_family
from support.lanes import uses_subprocess


def directly():
    subprocess.run(["true"], check=True)


def through_a_helper():
    return [directly() for _ in range(2)]


def through_a_class():
    return Launch("name")


def in_this_process(depth):
    return in_this_process(depth - 1) if depth else check_family("llama")


@pytest.mark.parametrize("function", [directly, through_a_helper, through_a_class, in_this_process])
def test_a_process_is_found_behind_helpers_and_classes(function):
    assert uses_subprocess(function) == (function is not in_this_process)
