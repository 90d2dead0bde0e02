"""This module declares the commands and their options. It must import nothing that loads NumPy.

An option that is given twice either uses both values or is refused. No value is dropped silently.
"""

import argparse
from typing import Any

from .. import __version__
from ..inference.methods import CHOICES
from ..models._constants import NOISES
from ..models.priors import BUILT_IN

# These are the classes of prior, by the name that --prior takes.
PRIORS = {name.replace("_", "-"): prior_class for name, prior_class in BUILT_IN.items()}

# These options of ``fit`` give columns a role. Each is listed with its help.
COLUMN_OPTIONS = {
    "--targets": "what to predict; ARFF and NPZ files can declare their own",
    "--ignore": "columns to leave out",
    "--keep": "features to use although they look like identifiers",
    "--covariates": "features that are always in the model, unshrunk",
    "--categorical": "features whose numbers are category codes",
    "--random-effects": "subjects, sites or batches; an --id that repeats is one by itself",
    "--dependence": "the time, or coordinates: rows that are near in them are alike",
}

# An option can be added to a parser, or to one of its groups.
type _OptionGroup = argparse._ActionsContainer


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="sbmtl", description="Find which features matter for which outcomes, and how surely."
    )
    parser.add_argument("--version", action="version", version=f"sbmtl {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, purpose: str, *, module: str) -> argparse.ArgumentParser:
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        command = subparsers.add_parser(name, help=purpose, description=sentence)
        command.register("action", None, _StoreOnce)  # for every option that names no action
        command.set_defaults(module=module)
        return command

    _declare_fit(add_command("fit", "fit a model to a file, and save it", module="fitting"))
    _declare_predict(
        add_command("predict", "predict the rows of a file, as CSV", module="saved_models")
    )
    _declare_cv(
        add_command("cv", "cross-validate a model, and list its scores as CSV", module="validation")
    )
    _declare_report(
        add_command("report", "write the report of a saved model", module="saved_models")
    )
    _declare_heritability(
        add_command("heritability", "list the heritabilities, as CSV", module="saved_models")
    )
    _declare_summary(
        add_command(
            "summary", "list the effects by feature and task, as CSV", module="saved_models"
        )
    )
    _declare_score(
        add_command(
            "score",
            "measure the accuracy on a file that has targets, as CSV",
            module="saved_models",
        )
    )
    _declare_signals(
        add_command("signals", "list the credible sets of features, as CSV", module="saved_models")
    )
    _declare_transfer(
        add_command("transfer", "learn new targets from a few rows and a model", module="fitting")
    )
    _declare_demo(
        add_command("demo", "fit the paper's simulation, and write a report", module="fitting")
    )
    _declare_reproduce(
        add_command("reproduce", "run an experiment of the paper", module="reproduce")
    )
    return parser


# The options of each command.


def _declare_fit(command: argparse.ArgumentParser) -> None:
    _add_saving_options(command)
    command.add_argument("--report", metavar="REPORT.html", help="also write a report")
    _add_reference_option(command)
    model = _add_training_data_and_model(command)
    model.add_argument(
        "--holdout",
        type=float,
        default=0.2,
        metavar="PROPORTION",
        help="of rows, for the report's accuracy (default: 0.2)",
    )

    statistics = command.add_argument_group("summary statistics", "Give a file for each trait.")
    statistics.add_argument(
        "--ld", nargs="+", metavar="FILE", help="the reference: PLINK filesets, or a matrix"
    )
    _add_value_list(statistics, "--sample-size", "N, or TRAIT=N for each, if the tables lack it")
    statistics.add_argument(
        "--reference-size", type=float, metavar="N", help="the samples behind a matrix"
    )
    statistics.add_argument(
        "--target-correlation", metavar="FILE.csv", help="of traits of the same samples"
    )


def _declare_cv(command: argparse.ArgumentParser) -> None:
    command.add_argument("--folds", type=int, default=5, help="default: 5")
    command.add_argument("--out", metavar="FILE.csv", help="default: standard output")
    _add_training_data_and_model(command)


def _add_training_data_and_model(command: argparse.ArgumentParser) -> _OptionGroup:
    """Add the options that say what to fit and how, and give the group of the model's options."""
    command.add_argument(
        "files",
        nargs="+",
        metavar="file",
        help="CSV, TSV (also .gz), Excel, Parquet, Stata, NPZ, ARFF, or PLINK's .bed or .pgen",
    )
    _add_target_options(command)

    columns = command.add_argument_group("columns", "Names or globs, separated by commas.")
    for option, purpose in COLUMN_OPTIONS.items():
        _add_column_names(columns, option, purpose)
    columns.add_argument("--no-random-effects", action="store_true", help="not even the --id")
    columns.add_argument(
        "--exposure", metavar="COLUMN", help="what counts are proportional to, or the trials"
    )
    columns.add_argument(
        "--smooth",
        nargs="?",
        const="*",
        action="append",
        metavar="A,B*",
        help="fit curves and interactions (default: of all features)",
    )
    _add_value_list(columns, "--interactions", "products of features, such as arm:month")

    reading = command.add_argument_group("reading")
    _add_file_format_options(reading)
    _add_value_list(reading, "--not-na", "spellings, such as NA or PLINK's -9, that are values")
    _add_joined_files(reading)
    _add_column_names(reading, "--pivot", "a long table's columns of targets' NAMES,VALUES")
    reading.add_argument(
        "--absent", choices=["zero", "missing"], help="what a row that it lacks means"
    )
    reading.add_argument("--groups", metavar="FILE", help="two columns: feature, group")
    reading.add_argument("--dask", action="store_true", help="read Parquet data or a .bed on Dask")
    reading.add_argument(
        "--scheduler", metavar="ADDRESS", help="with --dask, your cluster's scheduler"
    )

    model = command.add_argument_group("model")
    _add_model_options(model)
    return model


def _declare_predict(command: argparse.ArgumentParser) -> None:
    _add_model_and_csv(command)
    command.add_argument("files", nargs="+", metavar="file", help="the features, matched by name")
    command.add_argument(
        "--genetic-score", action="store_true", help="sum the genotypes' effects alone"
    )
    command.add_argument(
        "--given",
        action="store_true",
        help="use the targets that the file has, to predict the rest",
    )
    command.add_argument(
        "--interval",
        type=float,
        nargs="?",
        const=0.95,
        metavar="LEVEL",
        help="add the ends of an interval (default level: 0.95)",
    )
    _add_new_file_options(command)


def _declare_score(command: argparse.ArgumentParser) -> None:
    _add_model_and_csv(command)
    command.add_argument(
        "files", nargs="+", metavar="file", help="the features and targets, matched by name"
    )
    _add_new_file_options(command)


def _declare_summary(command: argparse.ArgumentParser) -> None:
    _add_model_and_csv(command)
    _add_reference_option(command)
    command.add_argument("--score-file", metavar="FILE", help="write weights for plink --score")


def _declare_heritability(command: argparse.ArgumentParser) -> None:
    _add_model_and_csv(command)
    command.add_argument(
        "--correlations", action="store_true", help="list the genetic correlations instead"
    )


def _declare_report(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a file written by fit")
    command.add_argument(
        "files", nargs="*", metavar="file", help="held-out rows, to measure accuracy"
    )
    command.add_argument(
        "--out", default="report.html", metavar="REPORT.html", help="default: report.html"
    )
    _add_reference_option(command)
    _add_new_file_options(command)


def _declare_signals(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--coverage",
        type=float,
        default=0.95,
        help="the least probability of a set (default: 0.95)",
    )
    _add_model_and_csv(command)


def _declare_transfer(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a file written by fit")
    command.add_argument(
        "files", nargs="+", metavar="file", help="the model's features, and the new targets"
    )
    command.add_argument("--targets", required=True, action="append", metavar="A,B*")
    _add_saving_options(command)
    _add_target_options(command)
    _add_new_file_options(command)


def _declare_demo(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", default="sbmtl-demo", metavar="DIR", help="default: sbmtl-demo")


def _declare_reproduce(command: argparse.ArgumentParser) -> None:
    command.add_argument("experiment", choices=["figure2", "table1", "figure3"])
    command.add_argument(
        "--data", metavar="DIR", help="Mulan's ARFF files (default: SBMTL_DATA, then OpenML)"
    )
    command.add_argument(
        "--out", default="sbmtl-results", metavar="DIR", help="default: sbmtl-results"
    )
    command.add_argument(
        "--repeats", type=int, help="default: the paper's 25 for figure2, otherwise 5"
    )


# Sets of options.


def _add_model_options(group: _OptionGroup) -> None:
    """Add the options that choose the model and the method."""
    group.add_argument(
        "--method",
        choices=CHOICES,
        default="auto",
        help="default: auto, which is ep, or vi with screening for a genome",
    )
    group.add_argument(
        "--prior", type=_parse_prior_name, choices=PRIORS, metavar="NAME", help=", ".join(PRIORS)
    )
    group.add_argument("--rank", type=int, help="of the task covariance (default: up to 10)")
    group.add_argument("--noise", choices=["auto", *NOISES], default="auto")
    group.add_argument(
        "--task-specific",
        action=_SwitchOnce,
        help="whether a feature can act on only some targets (default: yes, except under nuts)",
    )
    group.add_argument("--seed", type=int, default=0, help="of the held-out rows and the samplers")


def _add_reference_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--reference",
        type=_parse_column_and_level,
        action="append",
        metavar="NAME=LEVEL",
        help="compare a category's other levels with this one; can be repeated",
    )


def _add_saving_options(command: argparse.ArgumentParser) -> None:
    """Add the options of the commands that save a model."""
    command.add_argument("--out", required=True, metavar="MODEL.nc", help="where to save the model")
    saved_detail = command.add_mutually_exclusive_group()
    saved_detail.add_argument(
        "--row-level", action="store_true", help="also save what can give training rows away"
    )
    saved_detail.add_argument(
        "--means-only", action="store_true", help="save no draws and no signals"
    )


def _add_target_options(command: argparse.ArgumentParser) -> None:
    """Add the options of the commands that learn from the targets of a file."""
    command.add_argument(
        "--summary-rows", choices=["skip", "keep"], help="rows such as Total or Mean, at either end"
    )

    likelihoods = command.add_argument_group("kinds of target")
    _add_column_names(likelihoods, "--binary", "labels")
    _add_column_names(likelihoods, "--continuous", "Gaussian numbers")
    _add_value_list(likelihoods, "--positive", "the label counted as 1")
    likelihoods.add_argument(
        "--likelihood",
        type=_parse_target_and_likelihood,
        action="append",
        metavar="NAME=KIND",
        help="student_t, lognormal, poisson, negative_binomial, zero_inflated, binomial, "
        "categorical, ordinal, or ordinal:A,B,C with the levels in order; can be repeated. The "
        "word auto alone follows all the notices' advice",
    )


def _add_model_and_csv(command: argparse.ArgumentParser) -> None:
    """Add the arguments of the commands that read a saved model, and write a table."""
    command.add_argument("model", help="a file written by fit")
    command.add_argument("--out", metavar="FILE.csv", help="default: standard output")


def _add_new_file_options(command: argparse.ArgumentParser) -> None:
    """Add the options that say how to read a file of rows for a saved model."""
    _add_file_format_options(command)
    _add_joined_files(command)
    _add_column_names(command, "--ignore", "with --transpose: no samples")


def _add_joined_files(group: _OptionGroup) -> None:
    """Add the options that name further tables of the same rows."""
    group.add_argument("--targets-file", metavar="FILE", help="targets, joined on --id")
    group.add_argument("--covariates-file", metavar="FILE", help="covariates, joined on --id")


def _add_file_format_options(group: _OptionGroup) -> None:
    """Add the options that say how any data file is laid out and spelt."""
    group.add_argument("--id", metavar="COLUMN", help="the column that names the rows")
    group.add_argument("--sheet", help="the workbook's sheet")
    _add_value_list(group, "--na-values", "more spellings of a missing value")
    group.add_argument(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, . or , (default: as the file shows, or else as the model's did)",
    )
    group.add_argument("--encoding", metavar="NAME", help="if not Unicode or Windows-1252")
    group.add_argument(
        "--transpose", action="store_const", const=True, help="each column is a sample"
    )


# How values are parsed and stored.


def _add_value_list(group: _OptionGroup, option: str, purpose: str) -> None:
    """Add an option that takes values separated by commas, and can be repeated."""
    group.add_argument(option, type=_split_at_commas, action="extend", metavar="A,B", help=purpose)


def _add_column_names(group: _OptionGroup, option: str, purpose: str) -> None:
    """Add an option that takes names or globs, which are split once the columns are known."""
    group.add_argument(option, action="append", metavar="A,B*", help=purpose)


def _split_at_commas(text: str) -> list[str]:
    return text.split(",")


def _parse_prior_name(text: str) -> str:
    """Give a prior's name in ``PRIORS``, whatever its capitals, hyphens and underscores."""
    name_of_class = {prior_class.__name__.lower(): name for name, prior_class in PRIORS.items()}
    letters = text.lower().replace("-", "").replace("_", "")
    return name_of_class.get(letters, text)


def _parse_column_and_level(text: str) -> tuple[str, str]:
    column, _, level = text.partition("=")
    if not (column and level):
        raise argparse.ArgumentTypeError(f"write NAME=LEVEL, such as arm=placebo; got {text!r}")
    return column, level


def _parse_target_and_likelihood(text: str) -> tuple[str, str]:
    """Split NAME=KIND. Both a target's name and an ordinal level can hold an equals sign."""
    if text == "auto":
        return "*", text
    if "=ordinal:" in text:
        target, _, levels = text.partition("=ordinal:")
        likelihood = f"ordinal:{levels}"
    else:
        target, _, likelihood = text.rpartition("=")
    if not (target and likelihood):
        raise argparse.ArgumentTypeError(f"write NAME=KIND, such as visits=poisson; got {text!r}")
    return target, likelihood


class _StoreOnce(argparse.Action):
    """Store an option's value, and refuse a second one, which argparse would put in its place."""

    def value_to_store(self, values: Any, option_string: str | None) -> Any:
        return values

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        value = self.value_to_store(values, option_string)
        given_options = vars(namespace).setdefault("given_options", {})
        first_value = given_options.setdefault(self.dest, value)
        if first_value != value:
            parser.error(
                f"{self.option_strings[0]} takes one value, but was given both "
                f"{first_value} and {value}"
            )
        setattr(namespace, self.dest, value)


class _SwitchOnce(_StoreOnce, argparse.BooleanOptionalAction):
    """Take an option or its --no- form, but not both."""

    def value_to_store(self, values: Any, option_string: str | None) -> bool:
        return not str(option_string).startswith("--no-")
