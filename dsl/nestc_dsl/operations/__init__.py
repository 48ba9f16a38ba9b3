"""One record for each operation, loss and metric, beside its shape rule."""

from nestc_dsl.operations import layers, objectives, values

OPERATIONS = {operation.name: operation for operation in values.ALL + layers.ALL + objectives.ALL}
