"""A small cohort with a known truth, and ways to write it as PLINK's files."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from bed_reader import to_bed

from sbmtl._cli.main import main

N_SAMPLES = 400
N_VARIANTS = 40
CAUSES = ["rs7", "rs28"]
ALLELE_PAIRS = ["AG", "CT", "AC", "GT", "AT"]


@dataclasses.dataclass(frozen=True)
class Cohort:
    """The genotypes count each variant's first allele, and the tables are a .bim and a .fam."""

    genotypes: np.ndarray
    bim: pd.DataFrame
    fam: pd.DataFrame

    def with_bim(self, **columns):
        return dataclasses.replace(self, bim=self.bim.assign(**columns))

    def with_fam(self, **columns):
        return dataclasses.replace(self, fam=self.fam.assign(**columns))

    def take(self, samples=slice(None), variants=slice(None)):
        genotypes = self.genotypes[samples][:, variants]
        return Cohort(genotypes, self.bim.iloc[variants], self.fam.iloc[samples])

    def swapped(self):
        """Give the same calls, in a file that counts the other alleles."""
        bim = self.bim.assign(first=self.bim["second"], second=self.bim["first"])
        return Cohort(2 - self.genotypes, bim, self.fam)

    def on_other_strand(self, is_flipped=True):
        alleles = self.bim[["first", "second"]]
        complements = alleles.replace(dict(zip("ACGT", "TGCA", strict=True)))
        is_flipped = np.broadcast_to(is_flipped, len(alleles))
        return self.with_bim(**{n: alleles[n].mask(is_flipped, complements[n]) for n in alleles})

    def write(self, stem="cohort"):
        to_bed(f"{stem}.bed", self.genotypes.copy())
        self.bim.to_csv(f"{stem}.bim", sep="\t", header=False, index=False)
        self.fam.to_csv(f"{stem}.fam", sep=" ", header=False, index=False)
        return f"{stem}.bed"


def simulate_cohort():
    """Simulate variants on two chromosomes, of which neighbours are linked."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(2, N_SAMPLES, N_VARIANTS))
    for j in range(1, N_VARIANTS):
        latent[..., j] = 0.6 * latent[..., j - 1] + 0.8 * latent[..., j]
    genotypes = (latent > rng.uniform(0.2, 0.9, N_VARIANTS)).sum(0).astype(float)
    numbers = np.arange(N_VARIANTS)
    first, second = np.resize(np.array(list(map(list, ALLELE_PAIRS))), (N_VARIANTS, 2)).T
    bim = pd.DataFrame(
        {
            "chromosome": np.where(numbers < N_VARIANTS // 2, "1", "2"),
            "id": [f"rs{j}" for j in numbers],
            "centimorgans": 0,
            "position": 1000 * (numbers + 1),
            "first": first,
            "second": second,
        }
    )
    fam = pd.DataFrame({"FID": [f"f{i // 2}" for i in range(N_SAMPLES)]})
    fam = fam.assign(IID=[f"p{i}" for i in range(N_SAMPLES)], PAT=0, MAT=0)
    return Cohort(genotypes, bim, fam.assign(SEX=rng.integers(1, 3, N_SAMPLES), PHENOTYPE=-9))


def simulate_traits(cohort):
    """Simulate two traits. rs7 acts on both, rs28 on ldl alone, and age on hdl."""
    rng = np.random.default_rng(1)
    age = rng.integers(20, 80, N_SAMPLES)
    noise = rng.normal(size=(2, N_SAMPLES))
    hdl = 0.8 * cohort.genotypes[:, 7] + age / 40 + noise[0]
    ldl = -0.7 * cohort.genotypes[:, 7] + 0.9 * cohort.genotypes[:, 28] + noise[1]
    return cohort.fam[["FID", "IID"]].assign(hdl=hdl.round(5), ldl=ldl.round(5), age=age)


def run(line):
    """Run a command that must succeed."""
    assert main(line.split()) == 0


def rewrite_lines(name, change):
    """Replace each line of a text file by ``change`` of its fields."""
    path = Path(name)
    path.write_text("".join(change(line.split()) + "\n" for line in path.read_text().splitlines()))
