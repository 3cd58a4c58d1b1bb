"""`JointGibbs` in NumPy, for the many short runs of a study.

Only g carries the chain from one iteration to the next, and its update needs just three numbers
from the coefficients' noise. So the loop is over scalars, and all else is done for many iterations
at once. With the shrinkage s = g / (1 + g), and c = target − centre along the axes that g scales:

    1/sigma² ~ Gamma(df / 2, rate + (squares at g = ∞ + |c|² / (1 + g)) / 2),
    z − centre = s c + sigma √s noise.
"""

import jax
import numpy as np

from jbayes.models.linear.canonical import Canonical


class JointSweeps:
    """The engine's `HostSweeps`. `form` has a leading axis of data sets."""

    def __init__(self, form: Canonical, chains: int) -> None:
        self._form = form = jax.tree.map(lambda x: np.repeat(x, chains, axis=0), form)
        self._width, self._count = form.gain.shape[1], int(form.mixed[0].sum())
        mean, precision, squares = form.given(form.weight * ~form.mixed)
        conflict = (form.target - form.centre) * form.mixed
        self._mean, self._sd, self._conflict, self._from_z = (
            np.moveaxis(x, 0, -1).copy() for x in (mean, precision**-0.5, conflict, form.from_z)
        )
        self._rate, self._length = form.rate + squares / 2, np.linalg.norm(conflict, axis=1)
        self._shapes = [form.df / 2]
        if law := form.mixing:
            self._shapes += [law.shape + self._count / 2, *[law.shape + 1] * law.hyper]

    def start(self, generator: np.random.Generator) -> np.ndarray:
        """Beta and sigma are drawn before they are read, so only g has a start."""
        form = self._form
        state = np.ones((self._width + 1 + bool(form.mixing), len(self._rate)))
        if form.mixing:
            state[-1] = form.rough_g() * np.exp(generator.standard_normal(len(self._rate)))
        return state

    def variates(self, generator: np.random.Generator, iterations: int) -> np.ndarray:
        """A normal for each coefficient, then the standard gammas."""
        found = np.empty((self._width + len(self._shapes), iterations, len(self._rate)))
        generator.standard_normal(out=found[: self._width])
        for shape, out in zip(self._shapes, found[self._width :], strict=True):
            generator.standard_gamma(shape if np.ptp(shape) else shape[0], out=out)
        return found

    def run(self, state: np.ndarray, variates: np.ndarray) -> np.ndarray:
        width, noise, gammas = self._width, variates[: self._width], variates[self._width :]
        states, rate = np.empty((noise.shape[1], *state.shape)), self._rate
        z, mean = noise * self._sd[:, None], self._mean[:, None]
        if self._form.mixing:
            g = self._chain_of_g(state[-1], noise[-self._count :], gammas)
            states[:, -1], rest = g[1:], 1 / (1 + g[:-1])
            rate = rate + self._length**2 / 2 * rest
            mean = mean - self._conflict[:, None] * rest
            z[-self._count :] *= np.sqrt(g[:-1] * rest)
        z *= np.sqrt(rate / gammas[0], out=states[:, width])
        z += mean
        np.einsum("ijl,jtl->til", self._from_z, z, out=states[:, :width])
        return states

    def _chain_of_g(self, g: np.ndarray, noise: np.ndarray, gammas: np.ndarray) -> np.ndarray:
        """`g`, and its value after each iteration."""
        law, length = self._form.mixing, self._length
        assert law is not None
        direction = self._conflict[-self._count :] / np.where(length > 0, length, 1)
        along = np.einsum("jl,jtl->tl", direction, noise)
        across = np.maximum(np.einsum("jtl,jtl->tl", noise, noise) - along**2, 0)
        signal, doubled, chain = length**2, 2 * gammas, np.empty((len(along) + 1, len(g)))
        chain[0], squares, scale = g, 2 * self._rate, law.scale
        for t in range(len(along)):
            total = g + 1
            # s |c|² / sigma², and then |z − centre|² / sigma².
            ratio = g * signal * doubled[0, t] / (squares * total + signal)
            distance = (np.square(np.sqrt(ratio) + along[t]) + across[t]) * g / total
            prior = doubled[2, t] / (1 / scale + 1 / g) if law.hyper else scale
            g = np.divide(prior + distance, doubled[1, t], out=chain[t + 1])
        return chain
