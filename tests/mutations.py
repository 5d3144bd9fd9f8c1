"""Damages ONNX models in ways that still parse, so that the damage reaches the operators."""

from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from tensorkiln.compiler.frontend.registry import registered
from tensorkiln.compiler.frontend.schemas import find_schema

INTEGERS = [*range(-3, 9), 0, 1, -1, 33, 65, 1000, 10**5, 10**7, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1.0, 2.0, 1e-30, 1e6, 1e18, 3e38, np.inf, -np.inf, np.nan]
WORDS = ["", "n", "{}", "{0!x}", "\0", "é", "...", "a,a->", "location", "../x", "(a{999}){999}", "(a|b)*a.{30}"]
OPERATORS = sorted(registered())
MAX_SEED_BYTES = 1 << 14


def seeds_of(case):
    """A node test as it is, and with its inputs after the first as constants, which is how models hold them."""
    model, (inputs, _) = onnx.load_from_string(case[0]), case[1][0]
    variants = [case[0]]
    for value, data in list(zip(model.graph.input, inputs, strict=False))[1:]:
        if isinstance(data, np.ndarray | np.generic) and data.dtype != object:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), value.name))
    if model.graph.initializer:
        variants.append(model.SerializeToString())
    return [data for data in variants if len(data) <= MAX_SEED_BYTES]


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from messages_in(part)


class Mutator:
    """Each method that starts with `change` makes one change to `model`. `donor` gives another model to borrow from."""

    def __init__(self, model, random, donor):
        self.model, self.random, self.donor = model, random, donor
        self.pick, self.messages = random.choice, list(messages_in(model))

    def mutate(self):
        changes = [getattr(self, name) for name in dir(self) if name.startswith("change")]
        # There may be nothing of that kind to change, or onnx may refuse the value.
        with suppress(Exception):
            self.pick([*changes, self.change_a_field, self.change_an_attribute, self.change_a_shape])()

    def any(self, kind):
        return self.pick([message for message in self.messages if isinstance(message, kind)])

    def taken_initializer(self):
        return self.model.graph.initializer.pop(self.random.randrange(len(self.model.graph.initializer)))

    def name(self):
        node = self.any(onnx.NodeProto)
        return self.pick([*node.input, *node.output, ""])

    def word(self):
        if self.random.random() < 0.5:
            return self.pick([*WORDS, self.name()])
        texts = [x.s for x in messages_in(self.model) if isinstance(x, AttributeProto)]
        texts += [x.s for _ in range(20) for node in self.donor().graph.node[:3] for x in node.attribute]
        return self.pick([text for text in texts if text]).decode() * self.pick([1, 1, 1, 2, 40])

    def scalar(self, field):
        if field.enum_type:
            return self.pick(field.enum_type.values).number
        if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            return self.word() if field.type == FieldDescriptor.TYPE_STRING else self.word().encode()
        is_float = field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
        return self.pick(FLOATS if is_float else INTEGERS)

    def edit(self, items, new):
        position = self.random.randrange(len(items) + 1)
        match self.random.randrange(8):
            case 0:
                del items[position - 1]
            case 1:
                del items[position:]
            case 2:
                items.extend(list(items) * self.pick([1, 1, 2, 20]))
            case 3:
                items.insert(position, new)
            case 4:
                items[:] = [new] * len(items)
            case _:
                items[position - 1] = new

    def change_a_field(self):
        message = self.pick(self.messages)
        present = [field for field, _ in message.ListFields()]
        field = self.pick(present if self.random.random() < 0.7 else message.DESCRIPTOR.fields)
        value = getattr(message, field.name)
        if self.random.random() < 0.15:
            message.ClearField(field.name)
        elif field.is_repeated:
            self.edit(value, field.message_type._concrete_class() if field.message_type else self.scalar(field))
        elif field.message_type:
            value.SetInParent()
        else:
            setattr(message, field.name, self.scalar(field))

    def change_an_attribute(self):
        attribute = self.any(AttributeProto)
        name = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}[attribute.type]
        new = self.scalar(AttributeProto.DESCRIPTOR.fields_by_name[name])
        self.edit(getattr(attribute, name), new) if len(name) > 1 else setattr(attribute, name, new)

    def change_to_have_an_attribute(self):
        node = self.any(onnx.NodeProto)
        if schema := find_schema(
            node.domain, node.op_type, self.pick([1, *(x.version for x in self.model.opset_import)])
        ):
            name = self.pick(sorted(schema.attributes))
            kind = schema.attributes[name].type.name
        else:
            parameters = registered()[node.domain, node.op_type][-1]._parameters
            name, kind = (
                self.pick([x for x in parameters if parameters[x].kind == 3]),
                self.pick(["INT", "INT", "FLOAT"]),
            )
        make = {"INT": lambda: self.pick(INTEGERS), "FLOAT": lambda: self.pick(FLOATS), "STRING": self.word}
        item = make[kind.removesuffix("S")]
        value = [item() for _ in range(self.pick([1, 2, 2, 4]))] if kind.endswith("S") else item()
        node.attribute.append(helper.make_attribute(name, value))

    def change_a_shape(self):
        dims = self.any(onnx.TensorShapeProto).dim
        match self.random.randrange(6):
            case 0:
                del dims[self.pick([0, 1, -1]) :]
            case 1:
                dims.extend([*dims] * self.pick([1, 7]) if self.random.random() < 0.2 else [dims.add(dim_value=1)][:0])
            case 2:
                self.pick(dims).dim_param = "n"
            case 3:
                for dim in dims:
                    dim.Clear()
            case _:
                self.pick(dims).dim_value = self.pick(INTEGERS)

    def change_a_type(self):
        old, new = self.any(onnx.TypeProto.Tensor).elem_type, self.pick(TensorProto.DataType.values())
        if self.random.random() < 0.2:
            type, wrap = self.any(onnx.TypeProto), self.pick(["sequence", "optional"])
            type.CopyFrom(getattr(helper, f"make_{wrap}_type_proto")(type))
        for message in self.messages:
            if isinstance(message, onnx.TypeProto.Tensor) and message.elem_type == old and self.random.random() < 0.8:
                message.elem_type = new

    def change_the_elements(self):
        tensor = self.any(TensorProto)
        if max(tensor.dims, default=0) > MAX_SEED_BYTES or tensor.data_location:
            return
        array = numpy_helper.to_array(tensor).copy()
        if self.random.random() < 0.3:
            array = np.resize(array, [self.pick([0, 1, 1, 2, 3, 5]) for _ in range(self.pick([0, 1, 1, 2, 3]))])
        else:
            array.flat[self.pick([slice(None), *range(min(array.size, 8))])] = self.number(array.dtype)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    def number(self, dtype):
        with np.errstate(all="ignore"):
            return np.array(self.pick(FLOATS if dtype.kind == "f" else INTEGERS)).astype(dtype)

    def change_an_input_to_a_constant(self):
        """A broadcast one may have any size."""
        graph = self.model.graph
        position = self.random.randrange(len(graph.input))
        name, type = graph.input[position].name, graph.input[position].type.tensor_type
        fill = self.number(helper.tensor_dtype_to_np_dtype(type.elem_type))
        shape = [dim.dim_value for dim in type.shape.dim]
        graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), f"{name}.shape"))
        value = numpy_helper.from_array(fill.reshape(1))
        graph.node.append(helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=value))
        del graph.input[position]

    def change_a_constant_to_an_input(self):
        tensor = self.taken_initializer()
        self.model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))

    def change_a_constant_to_sparse(self):
        tensor = self.taken_initializer()
        sparse = self.model.graph.sparse_initializer.add(dims=tensor.dims, values=tensor)
        sparse.values.dims[:] = [count := min(int(np.prod(tensor.dims)), 1000)]
        sparse.indices.CopyFrom(numpy_helper.from_array(np.arange(count)))

    def change_the_operands(self):
        node = self.any(onnx.NodeProto)
        self.edit(self.pick([node.input, node.input, node.output]), self.name())

    def change_to_have_more_outputs(self):
        node = self.pick(self.model.graph.node)
        node.output.append(f"extra{len(node.output)}")
        self.model.graph.output.add(name=node.output[-1])

    def change_the_operator(self):
        node = self.any(onnx.NodeProto)
        node.domain, node.op_type = self.pick(OPERATORS)
        if self.random.random() < 0.7:
            del node.attribute[:]

    def change_the_opset(self):
        self.any(onnx.OperatorSetIdProto).version = self.random.randrange(30)

    def change_to_feed_another_model(self):
        graph, other = self.model.graph, self.donor().graph
        names = {other.input[0].name: graph.output[0].name, "": ""}

        def renamed(name):
            return names.get(name, f"{name}.{len(graph.node)}")

        for message in messages_in(other):
            if isinstance(message, onnx.NodeProto):
                message.input[:], message.output[:] = map(renamed, message.input), map(renamed, message.output)
            elif isinstance(message, onnx.ValueInfoProto | TensorProto):
                message.name = renamed(message.name)
        del other.input[0], graph.output[:]
        graph.MergeFrom(other)

    def change_to_a_function(self):
        graph, name = self.model.graph, f"F{len(self.model.functions)}"
        inputs, outputs = [x.name for x in (*graph.input, *graph.initializer)], [x.name for x in graph.output]
        self.model.functions.append(helper.make_function("local", name, inputs, outputs, graph.node, []))
        del graph.node[:]
        graph.node.append(helper.make_node(name, inputs, outputs, domain="local"))

    def change_to_a_branch(self):
        """In a branch, a check that is certain to fail does not end the import."""
        graph = self.model.graph
        inner, condition = helper.make_graph(graph.node, "", [], graph.output), f"if{len(graph.input)}"
        graph.input.append(helper.make_tensor_value_info(condition, TensorProto.BOOL, []))
        del graph.node[:]
        outputs = [x.name for x in graph.output]
        graph.node.append(helper.make_node("If", [condition], outputs, then_branch=inner, else_branch=inner))
