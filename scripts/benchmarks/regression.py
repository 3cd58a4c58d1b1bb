import numpy as np
import pandas as pd


def worked_example() -> pd.DataFrame:
    """Thirty rows with the sufficient statistics of Clyde's Zellner–Siow example."""
    raw = np.c_[np.ones(30), np.random.default_rng(0).normal(size=(30, 2))]
    _, x, noise = np.linalg.qr(raw)[0].T * np.sqrt([[1], [25.00157], [18.220013]])
    return pd.DataFrame({"x": x, "y": -0.0968528 + 3.1250493 * x + noise})
