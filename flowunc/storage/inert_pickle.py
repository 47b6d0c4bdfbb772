"""Parsing a binary pickle into plain data, without importing or calling anything that it names.

`pickle.Unpickler` is not used even with a restricted `find_class`: it allocates the lengths and
memo indices that a file claims, and hashes keys of any depth. Here each opcode takes amortised
constant time and memory, besides its own argument, and nothing recurses.
"""

import io
import pickletools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import IO, Any, cast

from flowunc.errors import InputError

MAX_OPCODE_COUNT = 2**23  # A tensor takes about 40.
_MAX_LINE_LENGTH = 256
_LITERAL_OPCODES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_STRING_OPCODES = {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_UNSET = object()


# Instances compare by identity, because their contents can be cyclic or exponentially shared.
@dataclass(slots=True, eq=False, repr=False)
class Global:
    """A reference to a class or function, which is never imported."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """A call that is never made, with the items that the pickle assigns to its result."""

    function: str
    arguments: tuple[Any, ...]
    items: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class PersistentId:
    """A reference to data outside the pickle."""

    value: Any


def parse_pickle(file: IO[bytes], allowed_globals: Container[str]) -> tuple[Any, list[Any]]:
    """Returns the next pickle's root object and the values of all its persistent IDs.

    Dictionaries keep only their string keys, and sets become lists. BUILD's state is discarded,
    except that the attributes of an `argparse.Namespace` become its items.

    Raises:
        InputError: for a global outside `allowed_globals`, or over `MAX_OPCODE_COUNT` opcodes.
        ValueError: if the pickle is malformed or truncated.
    """
    parser = _Parser(allowed_globals)
    opcodes = pickletools.genops(cast(IO[bytes], _BoundedReader(file)))
    try:
        for opcode, argument, _ in opcodes:
            parser.apply_opcode(opcode.name, argument)
        return parser.stack.pop(), parser.persistent_ids
    except IndexError:
        raise ValueError(f"pickle stack underflow at opcode {parser.opcode_count}") from None


class _BoundedReader:
    """Clamps reads to the file's size, since `file.read(size)` allocates `size` bytes first."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        start = file.tell()
        self._size = file.seek(0, io.SEEK_END) - start
        file.seek(start)

    def read(self, size: int) -> bytes:
        return self._file.read(min(size, self._size))

    def readline(self) -> bytes:
        return self._file.readline(_MAX_LINE_LENGTH)


class _Parser:
    """The state of the pickle machine."""

    def __init__(self, allowed_globals: Container[str]) -> None:
        self.stack: list[Any] = []
        self.persistent_ids: list[Any] = []
        self.opcode_count = 0
        self._allowed_globals = allowed_globals
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._strings: dict[str, str] = {}

    def apply_opcode(self, name: str, argument: Any) -> None:
        self.opcode_count += 1
        if self.opcode_count > MAX_OPCODE_COUNT:
            raise InputError(
                f"its pickle has over {MAX_OPCODE_COUNT:,} opcodes; save only the state dict"
            )
        stack = self.stack
        match name:
            case _ if name in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if name in _STRING_OPCODES:
                # Interned, so that a repeated key is compared by identity and not by content.
                stack.append(self._strings.setdefault(argument, argument))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "BINPUT" | "LONG_BINPUT":
                self._store_memo(argument)
            case "MEMOIZE":
                self._memo.append(stack[-1])
            case "BINGET" | "LONG_BINGET":
                if argument >= len(self._memo) or self._memo[argument] is _UNSET:
                    raise ValueError(f"pickle memo index {argument} is undefined")
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop_to_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_values(int(name[-1]))))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "FROZENSET":
                stack.append(self._pop_to_mark())
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND":
                self._append_values(self._pop_values(1))
            case "APPENDS" | "ADDITEMS":
                self._append_values(self._pop_to_mark())
            case "SETITEM":
                self._set_items(self._pop_values(2))
            case "SETITEMS":
                self._set_items(self._pop_to_mark())
            case "GLOBAL":
                self._push_global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                self._push_global(*self._pop_values(2))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._pop_values(2)
                if not (isinstance(function, Global) and isinstance(arguments, tuple)):
                    raise ValueError(f"pickle opcode {name} needs a global and a tuple")
                stack.append(Call(function.name, arguments))
            case "BINPERSID":
                self.persistent_ids.append(stack[-1])
                stack[-1] = PersistentId(stack[-1])
            case "BUILD":
                match stack.pop(), stack[-1]:
                    case dict() as attributes, Call("argparse.Namespace") as namespace:
                        namespace.items = attributes
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"unsupported pickle opcode {name}")

    def _pop_values(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        start = self._marks.pop()
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def _store_memo(self, index: int) -> None:
        # Picklers number their memo entries consecutively.
        if index > self.opcode_count:
            raise ValueError(f"pickle memo index {index} exceeds the count of preceding opcodes")
        self._memo.extend([_UNSET] * (index + 1 - len(self._memo)))
        self._memo[index] = self.stack[-1]

    def _append_values(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, list):
            target.extend(values)
        elif not isinstance(target, Call):
            raise ValueError(f"the pickle appends to an object of type {type(target).__name__}")

    def _set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, Call) else target
        if not isinstance(items, dict):
            raise ValueError(f"the pickle sets items on an object of type {type(target).__name__}")
        if len(values) % 2:
            raise ValueError("the pickle has a key without a value")
        for key, value in zip(values[::2], values[1::2], strict=True):
            # Hashing a tuple can take exponential time, and integers can be made to collide.
            if isinstance(key, str):
                items[key] = value

    def _push_global(self, module: Any, attribute: Any) -> None:
        if not (isinstance(module, str) and isinstance(attribute, str)):
            raise ValueError("the name of a pickle global is not a string")
        # Protocol 2 uses Python 2's module name.
        name = f"{'builtins' if module == '__builtin__' else module}.{attribute}"
        if name not in self._allowed_globals:
            raise InputError(
                f"holds the Python object {ascii(name[:100])[1:-1]}, and reading that could run "
                "code; flowunc reads only tensors and plain data, as "
                "`torch.save(model.state_dict(), path)` writes them"
            )
        self.stack.append(Global(name))
