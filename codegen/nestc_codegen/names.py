"""Python names for a program's names, none of which is reserved."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable

# Three such names, an `=` and an operator fit on one line of a method.
LONGEST = 28
_STEM = 21  # leaves room for a number

_UNUSABLE = frozenset({*keyword.kwlist, "l", "I", "O"})

# The public attributes of a torch.nn.Module, and those that DenseGraph adds.
MODULE_ATTRIBUTES = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters npu parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad layer_names losses masks metrics outputs
    """.split()  # noqa: SIM905
)


class Namespace:
    """Hands out distinct identifiers, each as close as it can be to the name asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*_UNUSABLE, *taken}
        self._numbers: Counter[str] = Counter()

    def copy(self) -> "Namespace":
        return Namespace(self._taken)

    def claim_all(self, names: Iterable[str]) -> dict[str, str]:
        """Names that can keep their spelling go first, so that no respelling takes it."""
        ordered = sorted(dict.fromkeys(names), key=lambda name: not self._is_free(name))
        return {name: self.claim(name) for name in ordered}

    def claim(self, name: str) -> str:
        chosen = name if self._is_free(name) else self._respell(name)
        self._taken.add(chosen)
        return chosen

    def _is_free(self, name: str) -> bool:
        plain = re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) and len(name) <= LONGEST
        return bool(plain) and name not in self._taken

    def _respell(self, name: str) -> str:
        stem = re.sub("^[^A-Za-z]+|[^A-Za-z0-9_]", "", name)[:_STEM].rstrip("_") or "value"
        chosen = f"{stem}_" if keyword.iskeyword(stem) else stem
        while chosen in self._taken:
            self._numbers[stem] += 1
            chosen = f"{stem}_{self._numbers[stem] + 1}"
        return chosen
