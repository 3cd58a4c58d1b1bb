"""The PyMC model inside a Bambi model, with the quantities that Bambi reports."""

from typing import Any

import pytensor.tensor as pt

from jbayes.model.pymc_bridge.graph import Graph


def graph_of(spec: Any) -> Graph:
    """Bambi samples the intercept of centred predictors, and afterwards reports the plain one."""
    # Priors and aliases that were set since an earlier build take effect.
    spec.build()
    model = spec.backend.model
    renamed, intercepts, rows = {}, {}, []
    for built in spec.backend.distributional_components.values():
        component, design = built.component, built.design_matrix_without_intercept
        rows.append(_name(component))
        if design is not None:
            name = _name(component.intercept_term)
            slopes = [
                model[_name(term)].reshape((-1, *model[name].shape), ndim=model[name].ndim + 1)
                for term in component.common_terms.values()
            ]
            renamed[name] = f"{name}_centered"
            intercepts[name] = model[name] - pt.dot(design.mean(0), pt.concatenate(slopes))
    graph = Graph(model, renamed, intercepts, rows)
    graph.dims |= {
        name: graph.dims[other] for name, other in renamed.items() if other in graph.dims
    }
    graph.advice = (
        "Bambi builds the predictors into the model. For new rows, use its own "
        "model.predict(fit.to_arviz(), data=new)."
    )
    return graph


def _name(part: Any) -> str:
    return part.alias or part.name
