"""Updates the attributes that summarize one exported variable: `actual_range`, the global extents and `history`."""

from dataclasses import replace

from slabcut.engine.execution.computed import find_computed_source
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.variables import Variable, VariableSource
from slabcut.engine.model.references import BOUNDS_ATTRIBUTES, list_referenced_names
from slabcut.engine.operators.summaries import (
    DescribedCoordinates,
    compute_extent_updates,
    extend_history,
    measure_actual_range,
)
from slabcut.engine.runtime.context import ExecutionContext


def update_summary_attributes(
    output_metadata: OutputMetadata, expression: ArrayExpression, context: ExecutionContext | None, memory_bytes: int
) -> OutputMetadata:
    """Return the `output_metadata` of `expression` with ranges in place of dropped ones, and updated global attributes.

    Ranges are measured in `context` within `memory_bytes`. Without a `context`, only `dropped` is final.
    """
    attributes, variables = dict(output_metadata.attributes), dict(output_metadata.variables)
    expressions = {name: _to_expression(name, variable) for name, variable in variables.items() if variable.read}
    dropped = dict.fromkeys(output_metadata.dropped)
    for name, values in {"": expression, **expressions}.items():
        if (key := f"{name}:actual_range".lstrip(":")) in dropped and values.dtype.kind in "iuf":
            owner_attributes = variables[name].attributes if name else attributes
            actual_range = measure_actual_range(values, owner_attributes, context, memory_bytes) if context else ()
            if actual_range is not None:
                del dropped[key]
                if name:
                    new_attributes = {**variables[name].attributes, "actual_range": actual_range}
                    variables[name] = replace(variables[name], attributes=new_attributes)
                else:
                    attributes["actual_range"] = actual_range

    global_attributes = dict(output_metadata.global_attributes)
    source = expression.source
    is_computed = find_computed_source(source) is not None
    if is_computed or expression.ranges != ArrayExpression.from_source(source).ranges:
        coordinates = [
            DescribedCoordinates(
                variables[name].attributes,
                expressions[name],
                next(map(expressions.get, list_referenced_names(variables[name].attributes, BOUNDS_ATTRIBUTES)), None),
                is_reduced=is_computed,
            )
            for name in (*output_metadata.dimensions, *list_referenced_names(attributes, ["coordinates"]))
            if name in expressions
        ]
        updates = compute_extent_updates(global_attributes, coordinates, is_space_cut=True)
        dropped |= {f":{key}": None for key, value in updates.items() if value is None}
        global_attributes |= updates
    global_attributes["history"] = extend_history(
        global_attributes.get("history"), attributes["slabcut_source"], attributes["slabcut_recipe"]
    )
    attributes["slabcut_dropped"] = ", ".join(dropped) or None
    return output_metadata._replace(
        attributes=attributes, variables=variables, global_attributes=global_attributes, dropped=tuple(dropped)
    )


def _to_expression(name: str, variable: Variable) -> ArrayExpression:
    """Return the values of `variable`, which is called `name`, as an expression."""
    return ArrayExpression.from_source(VariableSource(name, variable))
