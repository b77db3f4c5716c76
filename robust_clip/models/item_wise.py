"""Runs a model on each item of an example: on both texts of a pair, or on each word."""

import dataclasses

import jax
import jax.numpy as jnp

from robust_clip.models.model import Inputs, Model, Randomness, Tree, Weights, fold_each


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemWise(Model):
    """From [examples, items, ...] to [examples, items, outputs]. The weights are the member's."""

    member: Model

    # Not by `module`, as a dataclass would: a user's need not be hashable.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, ItemWise) and self.member == other.member

    def __hash__(self) -> int:
        return hash(self.member)

    @staticmethod
    def of(member: Model) -> "ItemWise":
        shared = {field.name: getattr(member, field.name) for field in dataclasses.fields(Model)}
        return ItemWise(**shared, member=member)

    def init(self, key: jax.Array, x: Inputs) -> Weights:
        return self.member.init(key, _as_items(x))

    def apply(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        examples, items = jax.tree.leaves(x)[0].shape[:2]
        if random:
            keys = jax.vmap(fold_each, (None, 0), 1)(random.examples, jnp.arange(items))
            random = random._replace(examples=keys.reshape(-1))
        outputs, statistics = self.member.apply(weights, _as_items(x), random)
        return outputs.reshape(examples, items, -1), statistics

    def constants(self) -> Tree:
        return self.member.constants()

    def given(self, constants: Tree) -> Model:
        return dataclasses.replace(self, member=self.member.given(constants))


def _as_items(x: Inputs) -> Inputs:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), x)
