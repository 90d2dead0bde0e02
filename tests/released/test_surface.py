"""A program written against a release keeps working."""

import json

import pytest
from recording import FIXTURES, surface

RELEASED = json.loads((FIXTURES / "surface.json").read_text())


def broken_promises(released, current):
    broken = [name for part in released for name in released[part] if name not in current[part]]
    for flag, choices in released["flags"].items():
        accepted = current["flags"].get(flag) or choices
        broken += [f"{flag} {choice}" for choice in choices if choice not in accepted]
    for name, old in released["names"].items():
        new = current["names"].get(name, old)
        for position, parameter in enumerate(old):
            is_positional = parameter[1] == "POSITIONAL_OR_KEYWORD"
            if parameter not in (new[position : position + 1] if is_positional else new):
                broken.append(f"{name}({parameter[0]})")
        added = [parameter for parameter in new if parameter not in old]
        broken += [
            f"{name}({n})" for n, kind, default in added if not default and "VAR" not in kind
        ]
    return broken


def test_no_public_name_argument_or_flag_is_gone():
    assert broken_promises(RELEASED, surface()) == []


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        (lambda s: s["names"].pop("sbmtl.Posterior.lfsr"), "sbmtl.Posterior.lfsr"),
        (lambda s: s["names"]["sbmtl.load"].clear(), "sbmtl.load(path)"),
        (lambda s: s["names"]["sbmtl.compare"].reverse(), "sbmtl.compare(reference)"),
        (lambda s: s["names"]["sbmtl.load"].append(["x", "KEYWORD_ONLY", None]), "sbmtl.load(x)"),
        (lambda s: s["flags"].pop("fit --dask"), "fit --dask"),
        (lambda s: s["flags"]["fit --method"].remove("vi"), "fit --method vi"),
    ],
)
def test_a_break_is_noticed(change, broken):
    current = surface()
    change(current)
    assert broken in broken_promises(RELEASED, current)
