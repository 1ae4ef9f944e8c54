"""What a method's functions are given, and the table in which the loops find them."""

from typing import Any, NamedTuple

from normkit.kernels import Kernel


class Row(NamedTuple):
    """What a function of a tile needs besides its values. All is float32, and broadcasts."""

    parameters: Any  # three, each with its offset added
    constants: Any  # the kernel's two
    width: Any
    statistic: Any  # one for each row
    head_sum: Any  # of `Method.head_terms`, over the head that the tile lies in


class Method(NamedTuple):
    """A formula, as Triton functions. They may compute anything beyond a tensor's edges.

    Attributes:
        value: ``(x, row)`` to the output.
        gradients: ``(x, dy, row, by_row, by_head)`` to ``dx`` and each parameter's terms, which
            the loop adds up.
        statistic: ``(Σx², width, eps)`` to the one number that backward keeps of a row. An
            elementwise method has none.
        terms: ``(x, dy, row)`` to two tiles, whose sums over the row and over the head become
            ``by_row`` and ``by_head``.
        head_terms: ``(x, parameters)`` to a tile, whose sum is ``row.head_sum``. The kernel's
            second constant is then the number of heads; otherwise a row is one head.
        centred: The functions see ``x - mean(x)``.
        from_output: Backward is given the output in place of ``x``.
        scalar: Which parameter, if any, is a single number.
        widest: The longest row that backward can hold in registers. Longer ones are read twice.
    """

    value: Any
    gradients: Any
    statistic: Any = None
    terms: Any = None
    head_terms: Any = None
    centred: bool = False
    from_output: bool = False
    scalar: int = -1
    widest: int = 8192


METHODS: dict[str, Method] = {}


def method_of(kernel: Kernel) -> Method:
    if kernel.name == "memory_sharing" and kernel.constants[1]:
        return METHODS["centred_memory_sharing"]
    return METHODS[kernel.name]
