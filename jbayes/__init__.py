"""Bayesian inference on JAX, with thousands of chains at once."""

import jax

from jbayes import conjugate, datasets, densities, models, priors, random
from jbayes.errors import ConvergenceWarning, InputError
from jbayes.inference.evidence import bayes_factor, evidence
from jbayes.inference.fit import Fit, load
from jbayes.inference.fits import Fits
from jbayes.inference.importance import importance_sample, rejection_sample
from jbayes.inference.many import sample_many
from jbayes.inference.modes import laplace, optimize
from jbayes.inference.posterior import Posterior
from jbayes.inference.prior import prior_predictive
from jbayes.inference.sample import sample
from jbayes.inference.sensitivity import sensitivity
from jbayes.inputs.genotypes import Genotypes, genomic_relationship, read_plink
from jbayes.inputs.kernels import Kernel
from jbayes.inputs.pedigrees import Pedigree
from jbayes.inputs.relatives import Animal, Sire
from jbayes.inputs.tables import read_table
from jbayes.model.circular import circular
from jbayes.model.from_numpyro import from_numpyro
from jbayes.model.from_pymc import from_pymc
from jbayes.model.model import Model
from jbayes.model.supports import (
    covariance,
    integer,
    interval,
    ordered,
    positive,
    real,
    simplex,
)
from jbayes.models.averaging.average import average
from jbayes.models.cross_validation import cross_validate
from jbayes.models.exact import exact
from jbayes.numerics.records import static
from jbayes.numerics.threads import watch_for_forks, widen_xla_pool
from jbayes.samplers.gibbs import Gibbs
from jbayes.samplers.hastings import MetropolisHastings
from jbayes.samplers.hmc import HMC
from jbayes.samplers.independence import Independence
from jbayes.samplers.nuts import NUTS
from jbayes.samplers.protocol import Adaptation, Clock, Cost, Sampler
from jbayes.samplers.random_walk import AdaptiveMetropolis, RandomWalk
from jbayes.samplers.tempering import Tempering
from jbayes.studies.calibration import calibrate
from jbayes.studies.estimates import Estimates
from jbayes.studies.study import load_study, study
from jbayes.version import __version__

jax.config.update("jax_enable_x64", True)
widen_xla_pool()
watch_for_forks()

__all__ = [
    "HMC",
    "NUTS",
    "Adaptation",
    "AdaptiveMetropolis",
    "Animal",
    "Clock",
    "ConvergenceWarning",
    "Cost",
    "Estimates",
    "Fit",
    "Fits",
    "Genotypes",
    "Gibbs",
    "Independence",
    "InputError",
    "Kernel",
    "MetropolisHastings",
    "Model",
    "Pedigree",
    "Posterior",
    "RandomWalk",
    "Sampler",
    "Sire",
    "Tempering",
    "__version__",
    "average",
    "bayes_factor",
    "calibrate",
    "circular",
    "conjugate",
    "covariance",
    "cross_validate",
    "datasets",
    "densities",
    "evidence",
    "exact",
    "from_numpyro",
    "from_pymc",
    "genomic_relationship",
    "importance_sample",
    "integer",
    "interval",
    "laplace",
    "load",
    "load_study",
    "models",
    "optimize",
    "ordered",
    "positive",
    "prior_predictive",
    "priors",
    "random",
    "read_plink",
    "read_table",
    "real",
    "rejection_sample",
    "sample",
    "sample_many",
    "sensitivity",
    "simplex",
    "static",
    "study",
]
