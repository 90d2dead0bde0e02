"""Arguments and exit status. Nothing heavy is imported until a command runs."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from .. import __version__
from ..inference.methods import CHOICES
from ..models._constants import NOISES
from ..models.priors import BUILT_IN

PRIORS = {name.replace("_", "-"): variant for name, variant in BUILT_IN.items()}
COLUMN_OPTIONS = {
    "--targets": "what to predict; ARFF and NPZ files can declare their own",
    "--ignore": "columns to leave out",
    "--keep": "features to use although they look like identifiers",
    "--covariates": "features that are always in the model, unshrunk",
    "--categorical": "features whose numbers are category codes",
    "--random-effects": "subjects, sites or batches; an --id that repeats is one by itself",
}


def _discard(stream: TextIO) -> None:
    """Its reader, such as head, has had enough."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: object) -> None:
    """Progress and notices go to standard error. The work goes on if nobody is listening."""
    try:
        print(message, file=sys.stderr)
    except BrokenPipeError:
        _discard(sys.stderr)


class _StoreOnce(argparse.Action):
    """Store an option's value, and refuse a second one, which argparse would put in its place."""

    def value_of(self, values: Any, option: str | None) -> Any:
        return values

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        value = self.value_of(values, option_string)
        given = vars(namespace).setdefault("given_options", {})
        if given.setdefault(self.dest, value) != value:
            parser.error(
                f"{self.option_strings[0]} takes one value, but was given both "
                f"{given[self.dest]} and {value}"
            )
        setattr(namespace, self.dest, value)


class _SwitchOnce(_StoreOnce, argparse.BooleanOptionalAction):
    """Take an option or its --no- form, but not both."""

    def value_of(self, values: Any, option: str | None) -> bool:
        return not str(option).startswith("--no-")


def _prior_name(text: str) -> str:
    by_class = {variant.__name__.lower(): option for option, variant in PRIORS.items()}
    return by_class.get(text.lower().replace("-", "").replace("_", ""), text)


def _values(text: str) -> list[str]:
    return text.split(",")


def _add_list(parser: argparse._ActionsContainer, option: str, purpose: str) -> None:
    parser.add_argument(option, type=_values, action="extend", metavar="A,B", help=purpose)


def _add_names(parser: argparse._ActionsContainer, option: str, purpose: str) -> None:
    parser.add_argument(option, action="append", metavar="A,B*", help=purpose)


def _add_reading(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--id", metavar="COLUMN", help="the column that names the rows")
    parser.add_argument("--sheet", help="the workbook's sheet")
    _add_list(parser, "--na-values", "more spellings of a missing value")
    parser.add_argument(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, . or , (default: as the file shows, or else as the model's did)",
    )
    parser.add_argument("--encoding", metavar="NAME", help="if not Unicode or Windows-1252")
    parser.add_argument(
        "--transpose", action="store_const", const=True, help="each column is a sample"
    )


def _name_and_likelihood(text: str) -> tuple[str, str]:
    head, colon, levels = text.partition("=ordinal:")
    name, _, kind = (head, "=", f"ordinal:{levels}") if colon else text.rpartition("=")
    if not (name and kind):
        raise argparse.ArgumentTypeError(f"write NAME=KIND, such as visits=poisson; got {text!r}")
    return name, kind


def _add_targets(parser: argparse.ArgumentParser) -> None:
    """What the commands that learn from a file have in common."""
    parser.add_argument("--out", required=True, metavar="MODEL.nc", help="where to save the model")
    saved = parser.add_mutually_exclusive_group()
    saved.add_argument(
        "--row-level", action="store_true", help="also save what can give training rows away"
    )
    saved.add_argument("--means-only", action="store_true", help="save no draws and no signals")
    parser.add_argument(
        "--summary-rows", choices=["skip", "keep"], help="rows such as Total or Mean, at either end"
    )
    likelihoods = parser.add_argument_group("kinds of target")
    _add_names(likelihoods, "--binary", "labels")
    _add_names(likelihoods, "--continuous", "Gaussian numbers")
    _add_list(likelihoods, "--positive", "the label counted as 1")
    likelihoods.add_argument(
        "--likelihood",
        type=_name_and_likelihood,
        action="append",
        metavar="NAME=KIND",
        help="student_t, lognormal, poisson, negative_binomial, categorical, ordinal, or "
        "ordinal:A,B,C with the levels in order; can be repeated",
    )


def _add_fit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", help="CSV, TSV (also .gz), Excel, Parquet, Stata, NPZ, ARFF or PLINK's .bed"
    )
    _add_targets(parser)
    parser.add_argument("--report", metavar="REPORT.html", help="also write a report")
    columns = parser.add_argument_group("columns", "Names or globs, separated by commas.")
    for option, purpose in COLUMN_OPTIONS.items():
        _add_names(columns, option, purpose)
    columns.add_argument("--no-random-effects", action="store_true", help="not even the --id")
    columns.add_argument("--exposure", metavar="COLUMN", help="what counts are proportional to")
    columns.add_argument(
        "--smooth",
        nargs="?",
        const="*",
        action="append",
        metavar="A,B*",
        help="fit curves and interactions (default: of all features)",
    )
    reading = parser.add_argument_group("reading")
    _add_reading(reading)
    _add_list(reading, "--not-na", "spellings, such as NA or PLINK's -9, that are values")
    reading.add_argument("--targets-file", metavar="FILE", help="targets, joined on --id")
    reading.add_argument("--groups", metavar="FILE", help="two columns: feature, group")
    reading.add_argument("--dask", action="store_true", help="read Parquet data or a .bed on Dask")
    reading.add_argument(
        "--scheduler", metavar="ADDRESS", help="with --dask, your cluster's scheduler"
    )
    model = parser.add_argument_group("model")
    model.add_argument(
        "--method",
        choices=CHOICES,
        default="auto",
        help="default: auto, which is ep, or vi with screening for a genome",
    )
    model.add_argument(
        "--prior", type=_prior_name, choices=PRIORS, metavar="NAME", help=", ".join(PRIORS)
    )
    model.add_argument("--rank", type=int, help="of the task covariance (default: up to 10)")
    model.add_argument("--noise", choices=["auto", *NOISES], default="auto")
    model.add_argument(
        "--task-specific",
        action=_SwitchOnce,
        help="whether a feature can act on one target alone (default: yes under ep and gibbs)",
    )
    model.add_argument(
        "--holdout",
        type=float,
        default=0.2,
        metavar="PROPORTION",
        help="of rows, for the report's accuracy (default: 0.2)",
    )
    model.add_argument("--seed", type=int, default=0, help="of the holdout and the samplers")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sbmtl", description="Find which features matter for which outcomes, and how surely."
    )
    parser.add_argument("--version", action="version", version=f"sbmtl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
        )
        added.register("action", None, _StoreOnce)
        # Once a command has only its printing left, a closed pipe loses nothing.
        added.set_defaults(
            module=module, is_done=name in ("predict", "score", "signals", "summary")
        )
        return added

    _add_fit(command("fit", "commands", "fit a model to a file, and save it"))
    predict = command("predict", "commands", "predict the rows of a file, as CSV")
    summary = command("summary", "commands", "list the effects by feature and task, as CSV")
    score = command("score", "commands", "measure the accuracy on a file that has targets, as CSV")
    signals = command("signals", "commands", "list the credible sets of features, as CSV")
    signals.add_argument(
        "--coverage",
        type=float,
        default=0.95,
        help="the least probability of a set (default: 0.95)",
    )
    for reader in (predict, score, signals, summary):
        reader.add_argument("model", help="a file written by fit")
        reader.add_argument("--out", metavar="FILE.csv", help="default: standard output")
    predict.add_argument("file", help="the features, matched by name")
    predict.add_argument(
        "--given",
        action="store_true",
        help="use the targets that the file has, to predict the rest",
    )
    predict.add_argument(
        "--interval",
        type=float,
        nargs="?",
        const=0.95,
        metavar="LEVEL",
        help="add the ends of an interval (default level: 0.95)",
    )
    score.add_argument("file", help="the features and targets, matched by name")
    transfer = command("transfer", "commands", "learn new targets from a few rows and a model")
    transfer.add_argument("model", help="a file written by fit")
    transfer.add_argument("file", help="the model's features, and the new targets")
    transfer.add_argument("--targets", required=True, action="append", metavar="A,B*")
    _add_targets(transfer)
    for reader in (predict, score, transfer):
        _add_reading(reader)
        reader.add_argument(
            "--targets-file", metavar="FILE", help="a .bed's covariates and targets"
        )
        _add_names(reader, "--ignore", "with --transpose: no samples")
    demo = command("demo", "commands", "fit the paper's simulation, and write a report")
    demo.add_argument("--out", default="sbmtl-demo", metavar="DIR", help="default: sbmtl-demo")
    reproduce = command("reproduce", "reproduce", "run an experiment of the paper")
    reproduce.add_argument("experiment", choices=["figure2", "table1", "figure3"])
    reproduce.add_argument(
        "--data", metavar="DIR", help="Mulan's ARFF files (default: SBMTL_DATA, then OpenML)"
    )
    reproduce.add_argument(
        "--out", default="sbmtl-results", metavar="DIR", help="default: sbmtl-results"
    )
    reproduce.add_argument(
        "--repeats", type=int, help="default: the paper's 25 for figure2, otherwise 5"
    )
    return parser


def _stop(number: int, _: object) -> None:
    """Unwind, so that no half-written file is left."""
    say(f"sbmtl: stopped by {signal.Signals(number).name}")
    raise SystemExit(128 + number)


@contextlib.contextmanager
def _console(arguments: argparse.Namespace) -> Iterator[None]:
    """Print each warning once and plainly, print any name, and stop cleanly on a signal."""
    arguments.said = set()

    def show_warning(message: object, *_: object, **__: object) -> None:
        if str(message) not in arguments.said:
            arguments.said.add(str(message))
            say(f"Warning: {message}")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = show_warning
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _stop))
        yield
        sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one message and the status 2."""
    arguments = _parser().parse_args(argv)
    try:
        with _console(arguments):
            module = importlib.import_module(f"sbmtl._cli.{arguments.module}")
            getattr(module, arguments.command)(arguments)
    except BrokenPipeError:
        _discard(sys.stdout)
        return 0 if arguments.is_done else 141
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        say(f"sbmtl: error: {str(error) or type(error).__name__}")
        return 2
    except ModuleNotFoundError as error:
        extra = "[dask]" if str(error.name).split(".")[0] in ("dask", "distributed") else ""
        say(f'sbmtl: error: {error.name} is not installed. Run pip install ".{extra}" in a clone.')
        return 2
    except KeyboardInterrupt:
        say("sbmtl: interrupted")
        return 130
    return 0
