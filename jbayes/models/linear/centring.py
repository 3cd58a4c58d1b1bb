"""A linear model in coordinates where its posterior lies near 0, with a scale near 1."""

from typing import Any

import numpy as np

from jbayes.model.centring import Affine
from jbayes.numerics.records import Data


def centred(data: Data) -> tuple[dict[str, Any], dict[str, Affine]]:
    """The data for beta = origin + unit × basis × the new beta, and sigma = unit × the new sigma."""
    form = data["canonical"]
    least = np.sqrt((form.residual + 2 * form.rate) / form.rows) or np.abs(data["y"]).max() or 1.0
    mean, precision, squares = form.given(form.strength(np.array(least), np.array(form.rows)))
    unit = np.sqrt((squares + 2 * form.rate) / form.rows) or least
    # Unlike the canonical axes, a triangle with a positive diagonal is the same on every machine.
    triangle = np.linalg.qr(np.sqrt(precision / form.rows)[:, None] * form.to_z, mode="r")
    triangle *= np.sign(np.diagonal(triangle))[:, None]
    basis, origin = np.linalg.inv(triangle), form.from_z @ mean
    # A prior that does not scale with sigma has to be put in the new unit itself.
    stretch = 1.0 if form.scaled else unit
    form = form.replace(
        residual=form.residual / unit**2,
        to_z=form.to_z @ basis,
        from_z=triangle @ form.from_z,
        target=(form.target - form.gain * mean) / unit,
        centre=(form.centre - mean) / unit,
        weight=form.weight * stretch**2,
        prior_root=form.prior_root @ basis * stretch,
        prior_mean=triangle @ (form.prior_mean - origin) / unit,
        rate=form.rate / unit**2,
    )
    found, fitted = {**data, "canonical": form, "X": data["X"] @ basis}, data["X"] @ origin
    found |= {n: (data[n] - fitted) / unit for n in ("y", "censored", "truncated") if n in data}
    back = {"beta": Affine(unit * basis, origin), "sigma": Affine(unit)}
    if "X_missing" in data:
        found["X_missing"] = data["X_missing"] @ basis
        back["y_missing"] = Affine(unit, data["X_missing"] @ origin)
    return found, back
