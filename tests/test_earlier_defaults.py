"""A stored fit is never continued under another prior than its own."""

import re
from pathlib import Path

import numpy as np
import pytest
from stored_cases import RESTORING, built_in

import jbayes as jb

FOLDER = Path(__file__).parent / "stored" / "1" / "models"
pytestmark = [
    pytest.mark.filterwarnings("ignore::jbayes.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:.*could not be checked"),
]


@pytest.mark.parametrize("name", RESTORING)
def test_a_changed_default_is_refused_with_the_call_that_restores_it(name):
    ((argument, value),) = RESTORING[name].items()
    call = f"{argument}={value!r}".replace("'", '"')
    with pytest.raises(jb.InputError, match=re.escape(call)):
        jb.load(FOLDER / f"{name}.nc", built_in()[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", RESTORING)
def test_that_call_predicts_and_extends(name):
    fit = jb.load(FOLDER / f"{name}.nc", built_in(**RESTORING[name])[name]())
    assert all(np.isfinite(x).all() for x in fit.predict().draws.values())
    old, new = np.split(fit.extend(200).draws["beta"], [-200], axis=1)
    assert np.array_equal(old, fit.draws["beta"])
    assert (abs(new.mean((0, 1)) - old.mean((0, 1))) < 0.5 * new.std((0, 1))).all()


@pytest.mark.parametrize("name", ["dose_response", "censored", "mixed", "animal"])
def test_an_unchanged_default_needs_no_argument(name):
    model = built_in()[name]()
    assert jb.load(FOLDER / f"{name}.nc", model).model is model and not model.earlier_defaults


def test_a_stored_run_keeps_its_sampler_where_the_default_has_changed():
    model = built_in()["ridge"]()
    fit = jb.load(FOLDER / "ridge.nc", model)
    assert fit.model is model and fit.info["sampler"] == "MarkerSweep" != str(model.sampler)


def test_a_dose_response_names_the_priors_that_the_range_of_doses_gave():
    data = {"dose": [0.0, 1, 2, 4], "killed": [0, 3, 9, 19], "exposed": [20] * 4}
    advice, stretch = jb.models.dose_response(data).earlier_defaults, 4 / 0.1932
    pairs = re.findall(r"(\w+)=\((.*?), (.*?)\)", advice)
    named = {name: (float(first), float(second)) for name, first, second in pairs}
    assert named["mu_prior"] == pytest.approx((0.3093 * stretch, 10 * stretch))
    assert named["variance_prior"] == pytest.approx((2.000004, 0.001 * stretch**2))
    assert not jb.models.dose_response(data, **named).earlier_defaults
