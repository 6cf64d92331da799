"""Subspaces of bit strings under exclusive or."""

from collections.abc import Iterable


class BitSpan:
    """A subspace of bit masks, stored as a basis in reduced echelon form.

    Each basis mask has a highest bit, its pivot, that no other basis mask has.
    """

    def __init__(self, masks: Iterable[int] = ()) -> None:
        self._by_pivot: dict[int, int] = {}
        self.pivots = 0
        self.extend(masks)

    def __len__(self) -> int:
        return len(self._by_pivot)

    def __contains__(self, mask: int) -> bool:
        return not self.reduce_mask(mask)

    @property
    def basis(self) -> list[int]:
        """The basis masks, in ascending order."""
        return sorted(self._by_pivot.values())

    def reduce_mask(self, mask: int) -> int:
        """Return `mask` with every pivot bit eliminated by the basis. The result is 0 if `mask` is in the span."""
        while shared_pivots := mask & self.pivots:
            mask ^= self._by_pivot[shared_pivots & -shared_pivots]
        return mask

    def extend(self, masks: Iterable[int]) -> list[int]:
        """Add `masks` to the span, and return those that increased its dimension."""
        added = []
        for mask in masks:
            if remainder := self.reduce_mask(mask):
                pivot = 1 << remainder.bit_length() - 1
                self._by_pivot = {p: m ^ remainder if m & pivot else m for p, m in self._by_pivot.items()} | {
                    pivot: remainder
                }
                self.pivots |= pivot
                added.append(mask)
        return added


def list_unit_masks(count: int) -> list[int]:
    """Return the masks of the `count` lowest single bits: 1, 2, 4 and so on."""
    return [1 << bit for bit in range(count)]
