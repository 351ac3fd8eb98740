"""Turns the trainer's stacked parameters into tensors under Hugging Face's names."""

from tunix_common.models.tensors import tensor_places


def unstack(transposed, config):
    """Names each tensor in the result of `transpose_layers`, without copying it."""
    return {
        name: array if place is None else array[place]
        for param, array in transposed.items()
        for name, place in tensor_places(param, config).items()
    }
