"""Tables, formulas, pedigrees and genotypes, turned into checked arrays."""
