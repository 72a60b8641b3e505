"""Augmenting text that has been turned into token ids (section 7.4)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from corral.core import Batch, BatchTransform, Noise, per_member
from corral.core.trees import Tree, features
from corral.errors import CorralError
from corral.regularizers.inputs import replace_input


@dataclass(frozen=True)
class TokenDropout(BatchTransform):
    """Hides or replaces each token with probability p. Padding and labels stay as they are.

    So do each row's first and last tokens, where tokenizers put their special ones. The tokens are the
    inputs' ``input_ids``, or else their first tensor of integers ``[batch, length]``.

    Args:
        replacement: The id to put in a dropped token's place, such as ``tokenizer.mask_token_id``.
            By default the token is hidden from the others, through the ``attention_mask``.
        keep: Further ids that are never dropped, such as ``tokenizer.all_special_ids``. Without an
            ``attention_mask``, include the padding's id.

    Iyyer et al., "Deep unordered composition rivals syntactic methods for text classification", 2015.

    Example:
        >>> corral.TokenDropout(1.0, replacement=9, keep=[0]).apply(torch.tensor([[1, 5, 6, 0, 7, 2]]))
        tensor([[1, 9, 9, 0, 9, 2]])
    """

    replacement: int | None = None
    keep: Sequence[int] = ()

    allowed = "[0, 1]"
    rank = 42

    def check(self) -> None:
        if self.replacement is not None:
            self.require_within("replacement", "[0, inf)", whole=True)
        if not isinstance(self.keep, tuple) or not all(isinstance(each, int) for each in self.keep):
            raise CorralError(
                f"keep must be a list of token ids, but got {self.keep!r}. Pass tokenizer.all_special_ids."
            )

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        ids = self._find_ids(batch.x)
        mask = batch.x.get("attention_mask") if isinstance(batch.x, Mapping) else None
        if mask is not None and mask.shape != ids.shape:
            mask = None
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        position = real.cumsum(-1)
        ordinary = real & (position > 1) & (position < position[..., -1:])
        if self.keep:
            ordinary &= ~torch.isin(ids, ids.new_tensor(self.keep))
        dropped = ordinary & (noise.uniform(ids.shape) < per_member(strength, ids))
        if self.replacement is not None:
            replaced = ids.masked_fill(dropped, self.replacement)
            return batch._replace(x=replace_input(batch.x, ids, replaced))
        if mask is None:
            raise CorralError(
                f"{self!r} hides tokens through an attention_mask of their shape, but the inputs have none. "
                f"Add one, or pass replacement= with the id of a mask or unknown token."
            )
        return batch._replace(x={**batch.x, "attention_mask": mask.masked_fill(dropped, 0)})

    def _find_ids(self, x: Tree) -> Tensor:
        if isinstance(x, Mapping) and "input_ids" in x:
            return x["input_ids"]
        for values in features(x):
            if values.ndim == 3 and values.dtype in (torch.int32, torch.int64):
                return values
        found = [f"{values.dtype} {list(values.shape[1:])}" for values in features(x)]
        raise CorralError(
            f"{self!r} needs token ids of shape [batch, length], but got {found}. "
            f"For other inputs, use InputNoise or SwapNoise."
        )
