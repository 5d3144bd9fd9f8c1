"""Translates one PTX kernel to C, an instruction at a time and as the PTX manual defines each.

So what is simulated is the very text that a driver would get. An instruction that is not here is an error.
"""

import re

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_FLOAT_FORMULAS = {
    "neg": "-{0}",
    "rcp": "1 / {0}",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "abs": "__builtin_fabs({0})",
    "sqrt": "__builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "min": "__builtin_fmin({0}, {1})",
    "max": "__builtin_fmax({0}, {1})",
    "copysign": "__builtin_copysign({1}, {0})",
    "fma": "__builtin_fma({0}, {1}, {2})",
}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_TYPE = re.compile(r"[usbf](8|16|32|64)|pred|tf32|bf16")


def translate(entry):
    """`entry` is the text from a kernel's parameters to its closing brace. The C defines `compiled`."""
    head, body = entry.split("{", 1)
    parameters = re.findall(r"\.param \.(\w+) (\w+)", head)
    assert all(type in ("u64", "b64") for type, _ in parameters), "the runtime passes only words"
    kernel = _Kernel([name for _, name in parameters])
    lines = []
    for statement in re.sub(r"^\s*[{}]\s*$|(?<=;)\s*}|{\s*(?=\.reg)", "", body, flags=re.MULTILINE).split(";"):
        *labels, text = statement.split(":")
        lines += [f"{_label(label)}:;" for label in labels]
        lines += [kernel.statement(text.strip())] if text.strip() else []
    cases = "".join(f"case {number}: goto resume{number}; " for number in range(1, kernel.stops + 1))
    most_threads = re.search(r"\.maxntid (\d+)", head)[1]
    facts = len(kernel.registers), kernel.sizes["shared"], kernel.sizes["local"], len(parameters), most_threads
    return "\n".join(
        [
            '#include "machine.h"',
            "static enum stop run(thread *t) {",
            "u64 *restrict r = t->registers; u8 *p; f32 sums[4]; u32 words[4];",
            f"switch (t->resume) {{ {cases}}}",
            *lines,
            "return EXITED; }",
            f"const kernel compiled = {{run, {', '.join(map(str, facts))}}};",
        ]
    )


def _label(name):
    return name.strip().replace("$", "_")


def _bits(type):
    return 8 if type == "pred" else int(type[-2:].lstrip("usb"))


def _in_c(type):
    """The integer type that holds its bits."""
    return f"{'s' if type[0] == 's' else 'u'}{_bits(type)}"


class _Kernel:
    def __init__(self, parameters):
        self.registers, self.sizes, self.stops = {}, {"shared": 0, "local": 0}, 0
        self._known = {name: f"t->parameters[{number}]" for number, name in enumerate(parameters)}
        self._known |= {"%tid.x": "t->tid", "%ctaid.x": "t->ctaid"}

    def statement(self, text):
        if array := re.fullmatch(r"\.(shared|local) \.align (\d+) \.b8\s+(\S+)\[(\d+)\]", text):
            space, alignment, name, size = array.groups()
            start = self.sizes[space] + -self.sizes[space] % int(alignment)
            self._known[name] = f"(LOCAL_BASE + {start})" if space == "local" else f"{start}ull"
            self.sizes[space] = start + int(size)
            return ""
        if text.startswith((".reg", ".pragma")):
            return ""
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
        op, *suffixes = opcode.split(".")
        types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        operands = [operand.strip() for operand in re.findall(r"\s*(\{.*?\}|[^,]+)", rest)]
        method = getattr(self, f"_{op}", None) or (self._float if types[-1][0] == "f" else self._integer)
        code = method(op, suffixes, types, *operands)
        return f"if ({self.raw(guard)}) {{ {code} }}" if guard else code

    # Operands

    def raw(self, operand):
        if operand.startswith("!"):
            return f"!{self.raw(operand[1:])}"
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        assert operand in self._known or "." not in operand, f"the register {operand} is not simulated"
        return self._known.get(operand) or f"r[{self.registers.setdefault(operand, len(self.registers))}]"

    def read(self, operand, type):
        if type in ("f32", "f64"):
            return f"AS_{type}({self.raw(operand)})"
        if type == "f16":
            return f"from_half({self.raw(operand)})"
        return f"({_in_c(type)}){self.raw(operand)}"

    def write(self, operand, type, value):
        wrap = {"f32": "OF_f32", "f64": "OF_f64", "f16": "to_half", "pred": "1 & "}.get(type, f"({_in_c(type)})")
        return f"{self.raw(operand)} = {wrap}({value});"

    @staticmethod
    def _items(operand):
        return [item.strip() for item in operand.strip("{}").split(",")]

    def _address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return f"({self.raw(base)} + {self.raw(offset or '0')})"

    def _place(self, suffixes, address, size):
        """The arguments of an access to memory."""
        space = next((suffix for suffix in suffixes if suffix in ("global", "shared", "local")), "generic")
        return f"t, {space.upper()}, {self._address(address)}, {size}"

    # Arithmetic

    def _float(self, op, suffixes, types, result, *operands):
        type, mode = types[-1], next((x[1] for x in suffixes if x in ("rz", "rm", "rp")), None)
        assert type == "f32" or (type == "f64" and not mode), f"{op}.{'.'.join(suffixes)} is not simulated"
        flush = "flushed" if "ftz" in suffixes and type == "f32" else ""
        args = [f"(f64){flush}({self.read(operand, type)})" for operand in operands]
        value = f"{args[0]} {_OPERATORS[op]} {args[1]}" if op in _OPERATORS else _FLOAT_FORMULAS[op].format(*args)
        if mode:
            value = f"narrowed({value}, '{mode}')"
        elif op == "fma" and type == "f32":  # The others round through a double with no harm.
            value = value.replace("fma", "fmaf")
        value = f"__builtin_fmin(__builtin_fmax({value}, 0), 1)" if "sat" in suffixes else value
        return self.write(result, type, f"{flush}({value})")

    def _integer(self, op, suffixes, types, result, *operands):
        type, bits = types[-1], _bits(types[-1])
        assert "sat" not in suffixes and "cc" not in suffixes
        a, b, *_ = [*(self.read(operand, type) for operand in operands), None]
        if op in ("mul", "mad"):
            type = f"{type[0]}{2 * bits}" if "wide" in suffixes else type
            value = f"(unsigned __int128){a} * {b} >> {bits}" if "hi" in suffixes else f"(u64){a} * {b}"
            return self.write(result, type, f"({value}) + {self.raw(operands[2])}" if op == "mad" else value)
        if op in ("shl", "shr"):
            count = self.read(operands[1], "u32")
            shifted = f"(u64){a} << {count}" if op == "shl" else f"{a} >> {count}"
            beyond = f"-({a} < 0)" if op == "shr" and type[0] == "s" else "0"
            return self.write(result, type, f"{count} < {bits} ? {shifted} : {beyond}")
        if op in ("div", "rem"):  # A GPU does not trap, and what it gives for a divisor of 0 is unspecified.
            return self.write(result, type, f"{b} ? (__int128){a} {_OPERATORS[op]} {b} : 0x5a")
        if op in _OPERATORS:
            return self.write(result, type, f"(u64){a} {_OPERATORS[op]} {b}")
        formulas = {
            "not": f"~{a}",
            "neg": f"-(u64){a}",
            "abs": f"{a} < 0 ? -(u64){a} : {a}",
            "min": f"{a} < {b} ? {a} : {b}",
            "max": f"{a} < {b} ? {b} : {a}",
            "popc": f"__builtin_popcountll({a})",
            "clz": f"{a} ? __builtin_clzll({a}) - {64 - bits} : {bits}",
        }
        return self.write(result, type, formulas[op])

    def _bfe(self, _, suffixes, types, result, x, start, length):
        type, start, length = types[0], self.read(start, "u8"), self.read(length, "u8")
        field = f"({type[0]}64)((u64)({self.read(x, type)} >> {start}) << (64 - {length})) >> (64 - {length})"
        return self.write(result, type, f"{length} ? {field} : 0")

    def _bfi(self, _, suffixes, types, result, field, x, start, length):
        mask = f"(((1ull << {self.raw(length)}) - 1) << {self.raw(start)})"
        return self.write(
            result, types[0], f"({self.raw(x)} & ~{mask}) | ({self.raw(field)} << {self.raw(start)} & {mask})"
        )

    def _shf(self, _, suffixes, types, result, low, high, count):
        assert "wrap" in suffixes
        pair, count = f"({self.raw(high)} << 32 | {self.read(low, 'u32')})", f"({self.raw(count)} & 31)"
        return self.write(result, "u32", f"{pair} << {count} >> 32" if "l" in suffixes else f"{pair} >> {count}")

    def _prmt(self, _, suffixes, types, result, *operands):
        assert suffixes == ["b32"]
        return self.write(result, "u32", f"permuted({', '.join(map(self.raw, operands))})")

    def _setp(self, _, suffixes, types, result, *operands):
        test, (a, b) = suffixes[0], (self.read(operand, types[0]) for operand in operands)
        assert "ftz" not in suffixes
        unordered = f"({a} != {a} || {b} != {b})" if types[0][0] == "f" else "0"
        if test in ("nan", "num"):
            return self.write(result, "pred", "!" * (test == "num") + unordered)
        joint = f"{unordered} ||" if len(test) == 3 else f"!{unordered} &&"
        return self.write(result, "pred", f"{joint} {a} {_COMPARISONS[test[:2]]} {b}")

    def _selp(self, _, suffixes, types, result, a, b, condition):
        return f"{self.raw(result)} = {self.raw(condition)} ? {self.raw(a)} : {self.raw(b)};"

    def _cvt(self, _, suffixes, types, result, operand, lower=None):
        if lower:  # The first source goes to the upper half.
            assert suffixes in (["rn", "f16x2", "f32"], ["rn", "bf16x2", "f32"])
            narrow = "to_half" if "f16x2" in suffixes else "to_bfloat"
            high, low = (f"(u32){narrow}({self.read(x, 'f32')})" for x in (operand, lower))
            return self.write(result, "u32", f"{high} << 16 | {low}")
        to, source = types
        value = self.read(operand, source)
        if to == "tf32":
            return self.write(
                result, "u32", f"{value} == {value} ? ({self.raw(operand)} + 0x1000) & ~0x1fff : 0x7fffe000"
            )
        if whole := next(filter(None, map(_TO_WHOLE.get, suffixes)), None):
            value = f"__builtin_{whole}({value})"
        assert not {"rz", "rm", "rp", "ftz"}.intersection(suffixes) and ("sat" not in suffixes or to[0] == "f")
        if source[0] == "f" and to[0] != "f":
            # Out of range saturates. What a NaN gives depends on the types, so nothing may rely on it.
            low, high = (-(2 ** (_bits(to) - 1)), 2 ** (_bits(to) - 1)) if to[0] == "s" else (0, 2 ** _bits(to))
            inside = f"{value} >= {high}.0 ? {high - 1}ull : (u64)({to}){value}"
            value = f"{value} != {value} ? 0x5a : {value} <= {low}.0 ? {low % 2**64}ull : {inside}"
        return self.write(result, to, f"__builtin_fmin(__builtin_fmax({value}, 0), 1)" if "sat" in suffixes else value)

    # Moving

    def _mov(self, _, suffixes, types, result, source):
        results, sources = self._items(result), self._items(source)
        given, bits = (_bits(types[0]) // len(parts) for parts in (sources, results))
        whole = " | ".join(f"(u64)(u{given}){self.raw(x)} << {given * i}" for i, x in enumerate(sources))
        type = "pred" if types[0] == "pred" else f"u{bits}"
        return " ".join(self.write(x, type, f"({whole}) >> {bits * i}") for i, x in enumerate(results) if x != "_")

    def _cvta(self, _, suffixes, types, result, source):
        window = f"{'-' if 'to' in suffixes else '+'} SHARED_BASE" if "shared" in suffixes else ""
        return self.write(result, "u64", f"{self.raw(source)} {window}")

    def _ld(self, _, suffixes, types, result, address):
        type, results = _in_c(types[0]), self._items(result)
        if "param" in suffixes:
            name, _, offset = address.strip("[]").partition("+")
            start = f"p = (u8 *)&{self._known[name]} + {offset or 0};"
        else:
            start = f"p = to_read({self._place(suffixes, address, len(results) * _bits(type) // 8)});"
        return start + "".join(self.write(x, type, f"(({type} *)p)[{i}]") for i, x in enumerate(results))

    def _st(self, _, suffixes, types, address, source):
        type, sources = _in_c(types[0]), self._items(source)
        place = self._place(suffixes, address, len(sources) * _bits(type) // 8)
        return f"store({place}, ({type}[]){{{', '.join(map(self.raw, sources))}}});"

    def _atom(self, _, suffixes, types, result, address, *operands):
        start = f"p = to_update({self._place(suffixes, address, 8)});"
        if "max" in suffixes:
            assert types == ["s64"]
            value = self.read(*operands, "s64")
            update = f"{self.raw(result)} = *(s64 *)p; if (*(s64 *)p < {value}) *(s64 *)p = {value};"
            return start + update
        assert "cas" in suffixes and types == ["b64"]
        exchange = f"__sync_val_compare_and_swap((u64 *)p, {', '.join(map(self.raw, operands))})"
        return start + self.write(result, "u64", exchange)

    def _cp(self, _, suffixes, types, *operands):
        if suffixes == ["async", "commit_group"]:
            return "t->groups++;"
        if suffixes == ["async", "wait_group"]:
            return f"await_copies(t, {int(operands[0])});"
        to, source, size, source_size = operands
        assert suffixes[::2] == ["async", "shared"] and suffixes[3:] == ["global"]
        assert int(size) in {"ca": (4, 8, 16), "cg": (16,)}[suffixes[1]]
        addresses = f"(u32){self._address(to)}, {self._address(source)}"
        return f"start_copy(t, {addresses}, {size}, {self.read(source_size, 'u32')});"

    def _ldmatrix(self, _, suffixes, types, result, address):
        results, transposes = self._items(result), "trans" in suffixes
        assert suffixes == ["sync", "aligned", "m8n8", f"x{len(results)}", *["trans"] * transposes, "shared", "b16"]
        load = f"load_matrices(t, {len(results)}, {int(transposes)}, words);"
        after = "".join(self.write(x, "u32", f"words[{i}]") for i, x in enumerate(results))
        return f"t->offer[0] = {self._address(address)}; {self._stop('AT_COLLECTIVE')} {load} {after}"

    # Control

    def _bra(self, _, suffixes, types, label):
        return f"goto {_label(label)};"

    def _ret(self, *_):
        return "return EXITED;"

    def _stop(self, reason, offer=()):
        self.stops += 1
        offered = "".join(f"t->offer[{i}] = {self.raw(x)};" for i, x in enumerate(offer))
        return f"{offered} t->resume = {self.stops}; return {reason}; resume{self.stops}:;"

    def _bar(self, _, suffixes, types, number):
        assert (suffixes, number) == (["sync"], "0")
        return self._stop("AT_BARRIER")

    def _shfl(self, _, suffixes, types, result, value, distance, last_lane, members):
        assert "bfly" in suffixes
        partner = f"(t->tid ^ {self.raw(distance)}) % WARP"
        whole_warp = f"{self.read(members, 's32')} == -1 && {self.read(last_lane, 'u32')} == 31"
        seen = f"{whole_warp} ? t->seen[{partner}][0] : -1"
        return self._stop("AT_COLLECTIVE", [value]) + self.write(result.split("|")[0], "u32", seen)

    def _mma(self, _, suffixes, types, *operands):
        results, left, right, sums = map(self._items, operands)
        if types[0] == "s32":
            shape = {4: "m16n8k32", 1: "m8n8k16"}[len(left)]
            assert suffixes == ["sync", "aligned", shape, "row", "col", "s32", *types[1:3], "s32"]
            signs = ", ".join({"s8": "1", "u8": "0"}[type] for type in types[1:3])
            before = "".join(f"words[{i}] = {self.raw(x)};" for i, x in enumerate(sums))
            after = "".join(self.write(x, "u32", f"words[{i}]") for i, x in enumerate(results))
            product = f"{'mma_bytes' if len(left) == 4 else 'mma_bytes_of_turing'}(t, {signs}, words);"
            return f"{self._stop('AT_COLLECTIVE', left + right)} {before} {product} {after}"
        depth = len(right) * (4 if types[1] == "tf32" else 8)
        assert suffixes[:5] == ["sync", "aligned", f"m16n8k{depth}", "row", "col"] and types[0] == types[3] == "f32"
        letter = {"f16": "h", "bf16": "b", "tf32": "t"}[types[1]]
        before = "".join(f"sums[{i}] = {self.read(x, 'f32')};" for i, x in enumerate(sums))
        after = "".join(self.write(x, "f32", f"sums[{i}]") for i, x in enumerate(results))
        return f"{self._stop('AT_COLLECTIVE', left + right)} {before} mma(t, '{letter}', {len(right)}, sums); {after}"
