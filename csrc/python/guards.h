// Evaluates the guards of transform's trace cache, which happens on every call. As in Dynamo, a
// trace is valid only while the Python values that `fn` read are unchanged.
// torchops/_trace/guards.py lists those reads; this file repeats them, and builds a cache key from
// what they find.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace torchops::detail::ops {

// How a guard reaches a value from its parent value, like Dynamo's GuardAccessor. An operand
// supplies the attribute name, key or index.
enum class Accessor {
  given,
  itself,  // the same value again, for a second Match
  constant,
  attribute,
  class_attribute,
  item,
  items,
  global,
  cell,
  call
};

// What the cache key records of a value. Numbers, strings and devices are recorded by content, and
// tensors, except under `identity`, by class, rank, dtype and device.
enum class Match {
  nothing,
  argument,  // like `identity`, but only the type of an int or a float
  identity,
  truth,   // whether it is None, False, missing or an empty dict
  object,  // the type, a container's length, and which earlier value it aliases
};

struct Read {
  Accessor accessor;
  int parent;
  py::object operand;
  Match match;
};

// Returns the value that the accessor reaches, or a null object if there is none.
inline py::object apply_accessor(Accessor accessor, py::handle from, py::handle operand) {
  const auto borrowed = [](PyObject* value) { return py::reinterpret_borrow<py::object>(value); };
  const auto owned = [](PyObject* value) {
    if (!value && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    if (!value) PyErr_Clear();
    return py::reinterpret_steal<py::object>(value);
  };
  PyObject* const source = from.ptr();
  if (accessor == Accessor::constant) return borrowed(operand.ptr());
  if (!source) return {};
  const auto* function =
      PyFunction_Check(source) ? reinterpret_cast<PyFunctionObject*>(source) : nullptr;
  switch (accessor) {
    case Accessor::itself:
      return borrowed(source);
    case Accessor::attribute:
      // Every function's guard reads these three attributes, so they bypass getattr.
      if (function) {
        static PyObject* const code = PyUnicode_InternFromString("__code__");
        static PyObject* const defaults = PyUnicode_InternFromString("__defaults__");
        static PyObject* const keywords = PyUnicode_InternFromString("__kwdefaults__");
        const auto or_none = [&](PyObject* value) { return borrowed(value ? value : Py_None); };
        if (operand.ptr() == code) return borrowed(function->func_code);
        if (operand.ptr() == defaults) return or_none(function->func_defaults);
        if (operand.ptr() == keywords) return or_none(function->func_kwdefaults);
      }
      return owned(PyObject_GetAttr(source, operand.ptr()));
    case Accessor::class_attribute:
      if (!PyType_Check(source)) return {};
      return borrowed(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(source), operand.ptr()));
    case Accessor::item: {
      if (PyDict_Check(source)) return borrowed(PyDict_GetItem(source, operand.ptr()));
      if (!PyLong_Check(operand.ptr()) || !(PyTuple_Check(source) || PyList_Check(source)))
        return {};
      const Py_ssize_t index = PyLong_AsSsize_t(operand.ptr());
      if (index < 0 || index >= Py_SIZE(source)) return {};
      return borrowed(PySequence_Fast_GET_ITEM(source, index));
    }
    case Accessor::items:
      return PyDict_Check(source) || PyAnySet_Check(source) ? owned(PySequence_Tuple(source))
                                                            : py::object();
    case Accessor::global: {
      if (!function) return {};
      PyObject* value = PyDict_GetItem(function->func_globals, operand.ptr());
      return borrowed(value ? value : PyDict_GetItem(function->func_builtins, operand.ptr()));
    }
    case Accessor::cell: {
      const Py_ssize_t index = PyLong_AsSsize_t(operand.ptr());
      if (!function || !function->func_closure || index >= Py_SIZE(function->func_closure))
        return {};
      return borrowed(PyCell_GET(PyTuple_GET_ITEM(function->func_closure, index)));
    }
    default:
      return owned(PyObject_CallNoArgs(source));
  }
}

inline bool is_tensor(PyObject* value) {
  return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

using Values = c10::SmallVector<py::object, 32>;

// Builds a cache key as a sequence of 8-byte words, in which a character tags each kind of value.
class Key {
 public:
  explicit Key(const py::dict& keywords) {
    append(char(c10::get_default_dtype_as_scalartype()));
    for (const auto keyword : keywords) append_text(keyword.first.ptr());
    append('.');
  }

  void add(const Values& values, size_t at, Match match) {
    PyObject* const value = values[at].ptr();
    if (match == Match::nothing) return;
    const bool is_missing = !value || value == Py_Ellipsis;
    if (match == Match::truth) {
      const bool is_false = is_missing || value == Py_None || value == Py_False ||
                            (PyDict_Check(value) && !PyDict_GET_SIZE(value));
      return append(is_false ? '0' : '1');
    }
    if (is_missing) return append('-');
    if (match == Match::argument && values.size() > kMaxLinearSearch) first_alias(values, at);
    if (!append_by_content(value, match)) {
      // An address needs no tag, because none is small enough to be mistaken for a tag character.
      if (match != Match::object) return append(value);
      append('o'), append(Py_TYPE(value));
      if (PyTuple_Check(value) || PyList_Check(value)) append(Py_SIZE(value));
      else if (PyDict_Check(value)) append(PyDict_GET_SIZE(value));
    }
    if (match == Match::object) append(first_alias(values, at));
  }

  py::bytes bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), 8 * words_.size()};
  }

 private:
  // Returns the index of the first value that is the same object. A whole layer's guard has
  // hundreds of values, for which a linear search would take longer than all the reads.
  int first_alias(const Values& values, size_t at) {
    PyObject* const value = values[at].ptr();
    if (values.size() <= kMaxLinearSearch) {
      int first = 0;
      while (values[first].ptr() != value) ++first;
      return first;
    }
    if (firsts_.empty()) firsts_.reserve(values.size() / 4);
    return firsts_.emplace(value, at).first->second;
  }

  template <class T>
  void append(const T& field) {
    static_assert(sizeof(T) <= 8);
    uint64_t word = 0;
    std::memcpy(&word, &field, sizeof(T));
    words_.push_back(word);
  }

  void append_text(PyObject* text) {
    const Py_ssize_t bytes = PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text);
    append('s'), append(char(PyUnicode_KIND(text))), append(bytes);
    const size_t start = words_.size();
    words_.resize(start + (bytes + 7) / 8);
    std::memcpy(words_.data() + start, PyUnicode_DATA(text), bytes);
  }

  bool append_by_content(PyObject* value, Match match) {
    if (PyFloat_CheckExact(value)) {
      append('f');
      if (match != Match::argument) append(PyFloat_AS_DOUBLE(value));
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
      append(overflow && match != Match::argument ? 'I' : 'i');
      if (match == Match::argument) return true;
      if (overflow)
        append_text(py::reinterpret_steal<py::object>(PyNumber_ToBase(value, 16)).ptr());
      else append(number);
    } else if (PyUnicode_CheckExact(value)) {
      append_text(value);
    } else if (THPDevice_Check(value)) {
      append('d'), append(reinterpret_cast<THPDevice*>(value)->device);
    } else if (match != Match::identity && is_tensor(value)) {
      const at::Tensor& x = THPVariable_Unpack(value);
      const at::Device device = x.device();
      append('t'), append(Py_TYPE(value));
      append(std::array{char(x.dim()), char(x.scalar_type()), char(device.type()),
                        char(device.index())});
    } else {
      return false;
    }
    return true;
  }

  static constexpr size_t kMaxLinearSearch = 128;

  c10::SmallVector<uint64_t, 128> words_;
  ska::flat_hash_map<PyObject*, int> firsts_;
};

// The reads that one function makes, and its traces, keyed by what those reads found. The first
// `given` reads are the function itself, its positional arguments, and its keyword arguments.
struct Guard {
  std::vector<Read> reads;
  std::vector<int> state;  // the indices of the reads that find a module's tensors
  size_t given = 0;
  py::dict traces;

  Guard(const std::vector<std::tuple<Accessor, int, py::object, Match>>& listed,
        std::vector<int> state)
      : state(std::move(state)) {
    for (const auto& [accessor, parent, operand, match] : listed) {
      reads.push_back({accessor, parent, operand, match});
      given += accessor == Accessor::given;
    }
  }

  // `values` starts with the given values. This appends the result of every other read.
  void read(Values& values) const {
    values.resize(given);
    for (size_t at = given; at < reads.size(); ++at)
      values.push_back(
          apply_accessor(reads[at].accessor, values[reads[at].parent], reads[at].operand));
  }

  py::bytes key(const Values& values, const py::dict& keywords) const {
    Key key(keywords);
    for (size_t at = 0; at < reads.size(); ++at) key.add(values, at, reads[at].match);
    return key.bytes();
  }

  // Returns the positional arguments, the keyword arguments, and then the state.
  py::tuple operands(const Values& values) const {
    py::tuple found(given - 1 + state.size());
    for (size_t i = 0; i < found.size(); ++i) {
      const py::object& value = values[i + 1 < given ? i + 1 : state[i + 1 - given]];
      found[i] = value ? value : py::none();
    }
    return found;
  }
};

// Returns the key under which a callable's guards are stored: the address of a function's or
// method's code object, or else of the callable's type.
inline py::int_ family(py::handle fn) {
  PyObject* inner = PyMethod_Check(fn.ptr()) ? PyMethod_GET_FUNCTION(fn.ptr()) : fn.ptr();
  const void* address = PyFunction_Check(inner) ? static_cast<void*>(PyFunction_GET_CODE(inner))
                                                : static_cast<void*>(Py_TYPE(inner));
  return reinterpret_cast<uintptr_t>(address);
}

inline Values given_values(py::handle fn, const py::tuple& args, const py::dict& keywords) {
  Values values{py::reinterpret_borrow<py::object>(fn)};
  for (const py::handle arg : args) values.push_back(py::reinterpret_borrow<py::object>(arg));
  for (const auto keyword : keywords)
    values.push_back(py::reinterpret_borrow<py::object>(keyword.second));
  return values;
}

// Returns the traces that may serve a call, and the operands from which they take their inputs.
// `guards` is a dict from each family to a tuple of Guards.
inline py::tuple look_up(py::handle guards, py::handle fn, const py::tuple& args,
                         const py::dict& keywords) {
  const auto listed =
      py::reinterpret_borrow<py::tuple>(PyDict_GetItem(guards.ptr(), family(fn).ptr()));
  Values values = given_values(fn, args, keywords);
  const size_t given = values.size();
  for (size_t g = 0; listed && g < listed.size(); ++g) {
    const Guard& guard = py::handle(PyTuple_GET_ITEM(listed.ptr(), g)).cast<const Guard&>();
    if (guard.given != given) continue;
    guard.read(values);
    const auto traces = py::reinterpret_borrow<py::object>(
        PyDict_GetItem(guard.traces.ptr(), guard.key(values, keywords).ptr()));
    if (!traces) continue;
    if (keywords.empty() && guard.state.empty()) return py::make_tuple(traces, args);
    return py::make_tuple(traces, guard.operands(values));
  }
  return py::make_tuple(py::tuple(), args);
}

inline PyObject* look_up_from_python(PyObject*, PyObject* const* args, Py_ssize_t) {
  HANDLE_TH_ERRORS
  const auto given = py::reinterpret_borrow<py::tuple>(args[2]);
  return look_up(args[0], args[1], given, py::reinterpret_borrow<py::dict>(args[3]))
      .release()
      .ptr();
  END_HANDLE_TH_ERRORS
}

inline void bind_guards(py::module_& module) {
  py::enum_<Accessor>(module, "Accessor")
      .value("given", Accessor::given)
      .value("itself", Accessor::itself)
      .value("constant", Accessor::constant)
      .value("attribute", Accessor::attribute)
      .value("class_attribute", Accessor::class_attribute)
      .value("item", Accessor::item)
      .value("items", Accessor::items)
      .value("global_", Accessor::global)
      .value("cell", Accessor::cell)
      .value("call", Accessor::call);
  py::enum_<Match>(module, "Match")
      .value("nothing", Match::nothing)
      .value("argument", Match::argument)
      .value("identity", Match::identity)
      .value("truth", Match::truth)
      .value("object", Match::object);
  // On the Python side, Ellipsis stands for a missing value.
  module.def("apply_accessor", [](Accessor accessor, py::handle from, py::handle operand) {
    const py::object value = apply_accessor(accessor, from, operand);
    return value ? value : py::ellipsis();
  });
  py::class_<Guard>(module, "Guard", py::dynamic_attr())
      .def(py::init<std::vector<std::tuple<Accessor, int, py::object, Match>>, std::vector<int>>())
      .def_readonly("traces", &Guard::traces)
      .def("key_of",
           [](const Guard& guard, const py::list& found, const py::dict& keywords) {
             Values values;
             for (const py::handle value : found)
               values.push_back(py::reinterpret_borrow<py::object>(value));
             return guard.key(values, keywords);
           })
      // Returns a call's key and operands. The key is None for another number of arguments.
      .def("evaluate",
           [](const Guard& guard, py::handle fn, const py::tuple& args,
              const py::dict& keywords) -> py::tuple {
             Values values = given_values(fn, args, keywords);
             if (values.size() != guard.given) return py::make_tuple(py::none(), args);
             guard.read(values);
             return py::make_tuple(guard.key(values, keywords), guard.operands(values));
           });
  module.def("family", family);
  // look_up is a raw METH_FASTCALL function, because pybind11's dispatch would take as long as the
  // look-up itself.
  static PyMethodDef method{
      "look_up", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(look_up_from_python)),
      METH_FASTCALL, nullptr};
  module.attr("look_up") = py::reinterpret_steal<py::object>(PyCFunction_New(&method, nullptr));
}

}  // namespace torchops::detail::ops
