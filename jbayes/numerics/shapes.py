"""Array types that state their axes, in jaxtyping's notation. Nothing checks them at run time.

`size` is the length of the flat vector of unconstrained parameters.
"""

from typing import Annotated, TypeAlias

import jax
import numpy as np

from jbayes.numerics.records import Array

# In a sampler's step: one data set, and all its chains.
Positions: TypeAlias = Annotated[jax.Array, "size chain"]
PerChain: TypeAlias = Annotated[jax.Array, "chain"]
FlatVector: TypeAlias = Annotated[Array, "size"]

# In adaptation: all data sets of a batch.
Points: TypeAlias = Annotated[Array, "dataset size point"]
PerDataset: TypeAlias = Annotated[Array, "dataset"]

# In diagnostics: a row for each scalar quantity.
ScalarDraws: TypeAlias = Annotated[Array, "scalar draw chain"]
PerScalar: TypeAlias = Annotated[Array, "scalar"]

# One quantity's draws: as they are held, and as users get them.
HeldDraws: TypeAlias = Annotated[np.ndarray, "dataset *shape draw chain"]
ChainDraws: TypeAlias = Annotated[np.ndarray, "chain draw *shape"]
