"""Composition of methods, as `optax.chain` composes gradient transformations."""

from collections.abc import Iterator

import jax

from icnjax.errors import UsageError
from icnjax.methods.base import (
    Batch,
    Context,
    Method,
    Metrics,
    PicturesByTitle,
    State,
    return_features_unchanged,
)
from icnjax.storage.run_directory import History


def chain(*methods: Method) -> Method:
    """Compose methods, so that each hook runs for every method from left to right.

    Args:
        *methods: Methods with distinct names.

    Returns:
        A method named `first+second`, whose state and settings are dictionaries by method name.

    Raises:
        UsageError: If two methods have the same name.
    """
    names = [method.name for method in methods]
    if len(set(names)) < len(names):
        raise UsageError(f"Each method may appear once, got {'+'.join(names)}.")

    def iterate_with_keys(key: jax.Array) -> Iterator[tuple[Method, jax.Array]]:
        # Stored runs depend on each key being derived from the method's index in the chain.
        for index, method in enumerate(methods):
            yield method, jax.random.fold_in(key, index)

    def init(key: jax.Array, context: Context) -> State:
        return {
            method.name: method.init(method_key, context)
            for method, method_key in iterate_with_keys(key)
        }

    def refresh(key: jax.Array, state: State, context: Context) -> tuple[State, Metrics]:
        next_state = {}
        metrics: Metrics = {}
        for method, method_key in iterate_with_keys(key):
            next_state[method.name], method_metrics = method.refresh(
                method_key, state[method.name], context
            )
            metrics.update(method_metrics)
        return next_state, metrics

    def transform_batch(
        key: jax.Array, state: State, context: Context, batch: Batch
    ) -> tuple[Batch, State]:
        next_state = {}
        for method, method_key in iterate_with_keys(key):
            batch, next_state[method.name] = method.transform_batch(
                method_key, state[method.name], context, batch
            )
        return batch, next_state

    def transform_features(
        key: jax.Array, state: State, context: Context, features: jax.Array, batch: Batch
    ) -> tuple[jax.Array, Batch, State]:
        next_state = {}
        for method, method_key in iterate_with_keys(key):
            features, batch, next_state[method.name] = method.transform_features(
                method_key, state[method.name], context, features, batch
            )
        return features, batch, next_state

    def adjust_loss(
        key: jax.Array,
        state: State,
        context: Context,
        loss: jax.Array,
        logits: jax.Array,
        batch: Batch,
    ) -> tuple[jax.Array, State]:
        next_state = {}
        for method, method_key in iterate_with_keys(key):
            loss, next_state[method.name] = method.adjust_loss(
                method_key, state[method.name], context, loss, logits, batch
            )
        return loss, next_state

    def collect_pictures(state: State, context: Context) -> PicturesByTitle:
        return {
            title: pictures
            for method in methods
            for title, pictures in method.pictures(state[method.name], context).items()
        }

    def collect_warnings(history: History) -> list[str]:
        return [message for method in methods for message in method.warnings(history)]

    def collect_memory(state: State) -> dict[str, jax.Array]:
        arrays: dict[str, jax.Array] = {}
        for method in methods:
            arrays.update(method.memory(state[method.name]))
        return arrays

    # The trainer recognizes the default hook by identity, and then accepts a model with no `head`.
    has_feature_hook = any(
        method.transform_features is not return_features_unchanged for method in methods
    )
    return Method(
        name="+".join(names),
        init=init,
        refresh=refresh,
        transform_batch=transform_batch,
        transform_features=transform_features if has_feature_hook else return_features_unchanged,
        adjust_loss=adjust_loss,
        pictures=collect_pictures,
        warnings=collect_warnings,
        anchors_logits=lambda task: any(method.anchors_logits(task) for method in methods),
        settings={method.name: method.settings for method in methods},
        memory=collect_memory,
        needs_pixels=any(method.needs_pixels for method in methods),
        needs_image_labels=any(method.needs_image_labels for method in methods),
    )
