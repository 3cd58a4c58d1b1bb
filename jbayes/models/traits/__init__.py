"""Several traits, as one model whose rows are each record's traits in turn."""
