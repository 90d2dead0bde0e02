"""An option that is given twice uses both values, or is refused."""

import argparse
import dataclasses

import numpy as np
import pytest
from cli_helpers import printed_error, run

import sbmtl
from sbmtl._cli.parser import build_parser

pytestmark = pytest.mark.usefixtures("curved_study")

FIT = "fit study.csv --targets y --out model.nc"


def test_no_option_of_any_command_keeps_only_its_last_value():
    (commands,) = build_parser()._subparsers._group_actions
    actions = [action for command in commands.choices.values() for action in command._actions]
    assert {"targets_file", "rank"} < {action.dest for action in actions}
    overwriting_types = (argparse._StoreAction, argparse.BooleanOptionalAction)
    assert [action.dest for action in actions if type(action) in overwriting_types] == []


@pytest.mark.parametrize(
    "options",
    [
        ["--targets-file", "a.tsv", "--targets-file", "b.tsv"],
        ["--rank", "1", "--rank", "2"],
        ["--out", "other.nc"],
        ["--task-specific", "--no-task-specific"],
    ],
    ids=lambda options: options[0],
)
def test_a_second_value_is_refused(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(FIT, *options)
    assert f"{options[0]} takes one value, but was given both" in capsys.readouterr().err


def test_lists_add_up():
    assert run(f"{FIT} --targets visits --smooth a --smooth b") == 0
    posterior = sbmtl.load("model.nc")
    assert posterior.task_names == ["y", "visits"]
    assert posterior.summary().loc[["a", "b"], "curved"].all()


@pytest.mark.parametrize(
    "options",
    [
        "--likelihood visits=poisson --likelihood visits=gaussian",
        "--likelihood visits=poisson --likelihood vis*=gaussian",
        "--continuous visits --likelihood visits=poisson",
    ],
)
def test_two_likelihoods_for_one_target_are_refused(options, capsys):
    message = printed_error(f"{FIT} --targets visits {options}", capsys)
    assert "poisson" in message
    assert "gaussian" in message


def test_a_later_likelihood_can_be_an_exception_to_a_glob():
    dataset = sbmtl.read_dataset(
        "study.csv", "y,visits", likelihood={"*": "student_t", "visits": "poisson"}
    )
    likelihoods = sbmtl.fit_dataset(dataset, smooth=True).likelihoods.values()
    assert [type(likelihood).__name__ for likelihood in likelihoods] == ["StudentT", "Poisson"]


def test_two_sets_of_sample_weights_are_refused():
    dataset = dataclasses.replace(sbmtl.read_dataset("study.csv", "y"), sample_weight=np.ones(200))
    with pytest.raises(ValueError, match="has its own sample_weight"):
        sbmtl.fit_dataset(dataset, sample_weight=np.ones(200))
