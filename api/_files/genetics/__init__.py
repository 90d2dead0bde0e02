"""This package reads and writes the files of genetics: genotypes, traits and summary statistics."""
