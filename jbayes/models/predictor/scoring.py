"""Fisher scoring: a quick maximum-likelihood fit, from which default priors take their scale."""

from collections.abc import Callable

import numpy as np
from scipy.special import log_expit, log_ndtr

# For a predictor eta: the log likelihood, and each row's score and Fisher information.
Likelihood = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]

_MOST_STEPS = 100
# The gain in log likelihood below which the iteration stops.
_TOLERANCE = 1e-7


def binomial(link: str, successes: np.ndarray, trials: np.ndarray) -> Likelihood:
    def at(eta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        if link == "probit":
            log_p, log_q = log_ndtr(eta), log_ndtr(-eta)
            log_slope = -(eta**2 + np.log(2 * np.pi)) / 2
        elif link == "cloglog":
            log_q = -np.exp(np.minimum(eta, 20))
            log_p = np.where(eta < -30, eta, np.log(-np.expm1(log_q)))
            log_slope = np.minimum(eta, 20) + log_q
        else:
            log_p = log_expit(eta)
            log_q = log_p - eta
            log_slope = log_p + log_q
        up, down, failures = (
            np.exp(log_slope - log_p),
            np.exp(log_slope - log_q),
            trials - successes,
        )
        total = successes @ log_p + failures @ log_q
        return total, successes * up - failures * down, trials * up * down

    return at


def poisson(counts: np.ndarray, repeats: np.ndarray) -> Likelihood:
    def at(eta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        mean = repeats * np.exp(eta)
        return (repeats * counts) @ eta - mean.sum(), repeats * counts - mean, mean

    return at


def fisher_scoring(
    X: np.ndarray, offset: np.ndarray, at: Likelihood
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of well-scaled columns X, by Fisher scoring from 0, and their information.

    Where the data are separated, the coefficients end large and their information near 0.
    """
    beta, ridge = np.zeros(X.shape[1]), np.eye(X.shape[1])
    with np.errstate(all="ignore"):
        value, score, weight = at(offset)
        for _ in range(_MOST_STEPS):
            gradient, information = score @ X, X.T * weight @ X
            if not 0 < (trace := information.trace()) < np.inf:
                return beta, 0 * ridge
            step = np.linalg.solve(information + 1e-15 * trace * ridge, gradient)
            while step @ gradient > _TOLERANCE:
                if (proposed := at(offset + X @ (beta + step)))[0] > value:
                    break
                step /= 2
            else:
                break
            beta, (value, score, weight) = beta + step, proposed
    return beta, information
