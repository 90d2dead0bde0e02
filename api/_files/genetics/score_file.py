"""This module writes a model's weights as a file for PLINK's --score."""

from ...inference.posterior.genetics import genetic_weights
from ...inference.public import Posterior, fit_of
from ...inference.writing import File, write_whole


def write_score_file(posterior: Posterior, path: File) -> None:
    """Write each variant's id, its counted allele, and its weight in each task.

    ``plink --score FILE 1 2 3 header sum`` then gives the first task's
    :meth:`~Posterior.genetic_score`. Put 4 in place of 3 for the second task, and so on.

    Parameters
    ----------
    posterior
        A fit to a PLINK fileset, or to summary statistics.
    path
        Where to write the file.
    """
    fit = fit_of(posterior)
    weights = genetic_weights(fit)
    assert fit.schema.variants is not None
    header = ["ID", "A1", *("_".join(task.split()) for task in posterior.task_names)]
    alleles = fit.schema.variants.table()["allele"]
    rows = zip(posterior.feature_names, alleles, weights.T.tolist(), strict=False)
    lines = (f"{name}\t{allele}\t" + "\t".join(map(repr, row)) for name, allele, row in rows)
    write_whole(path, "\n".join(["\t".join(header), *lines, ""]).encode())
