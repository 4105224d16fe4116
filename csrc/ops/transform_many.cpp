// The transform_many operator: it checks every item, and then runs them all in batches.
// item_groups.h describes its arguments.
#include "../numeric/stochastic.h"
#include "batch_launcher.h"
#include "item_forms.h"
#include "launches.h"
#include "operators.h"
#include "transform.h"

namespace torchops::detail::ops {
namespace {

constexpr const char* kOp = "transform_many";

// Rethrows an error from transform's checks under this operator's name, with the item's number.
template <class Error>
[[noreturn]] void throw_for_item(const Error& error, i64 place) {
  const std::string& message = error.msg();
  throw Error({__func__, __FILE__, __LINE__}, c10::str("torchops.", kOp, ": in item ", place, ", ",
                                                       message.substr(message.find(' ') + 1)));
}

// Recognises a contiguous item, which needs no shape inference: its program is elementwise, each
// input is 0-d or contiguous with one common shape, and every result has that shape too. Returns an
// input of that shape, or null for any other item.
const Tensor* contiguous_input_of(const Program& program, TensorList inputs) {
  if (!program.is_elementwise) return nullptr;
  const Tensor* like = &inputs[0];
  IndexSet whole;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& x = inputs[i];
    if (!has_data(x)) return nullptr;
    if (x.dim() == 0) continue;
    if (whole.none()) like = &x;
    whole.set(i);
    if (!x.is_contiguous() || x.sizes() != like->sizes()) return nullptr;
  }
  for (const Program::Output& output : program.outputs) {
    if (whole.any() && (output.broadcast_inputs & whole).none()) return nullptr;
  }
  return like;
}

struct Item {
  const ItemGroup* group;
  size_t at;  // the item's index in its group
  i64 place;
  size_t first_out;
  at::Device device = at::kCPU;
  // This is the element count of a contiguous item.
  i64 elements = 0;
  ItemForm* form = nullptr;  // Any other item needs shape inference, and has a form.
  // An item of a program with axes has a plan, unless a tensor has no data.
  const PlannedCall* planned = nullptr;
  Tensors buffers;
  Tensors own_inputs;  // If this is not empty, it replaces the item's part of the columns.
};

// One call of transform_many. `allocate` or `check_outs` must check the items before `run`.
class TransformMany {
 public:
  TransformMany(TensorList inputs, Text programs, at::IntArrayRef counts, at::IntArrayRef lengths,
                at::IntArrayRef places)
      : inputs_(inputs), groups_(item_groups_of(inputs, programs, counts, lengths, places)) {
    items_.reserve(places.size());
    for (const ItemGroup& group : groups_) {
      for (size_t at = 0; at < group.count; ++at, results_ += group.program->outputs.size()) {
        const i64 place = places[items_.size()];
        TORCH_CHECK_VALUE(
            group.program->random_layouts.empty() || (place >= 0 && place < kMaxStochasticItems),
            (Argument{kOp, "args"}), " must hold at most ", kMaxStochasticItems,
            " items where fn draws random bits, got item ", place);
        items_.push_back({&group, at, place, results_});
      }
    }
  }

  Tensors allocate() {
    Tensors outs;
    outs.reserve(results_);
    check_each([&](Item& item, TensorList inputs, const Tensor* like) {
      if (!like) {
        for (Tensor& out : infer_shapes(item, inputs).allocate()) outs.push_back(std::move(out));
        return;
      }
      for (const Program::Output& output : item.group->program->outputs)
        outs.push_back(ops::allocate(like->sizes(), like->strides(), output.dtype, item.device));
    });
    return outs;
  }

  void check_outs(TensorList all) {
    TORCH_CHECK_VALUE(all.size() == results_, (Argument{kOp, "out"}), " must hold ", results_,
                      " tensors, one for each result of each item, got ", all.size());
    BorrowedTensors read;
    std::vector<std::pair<const Item*, i64>> readers;
    // Numbers are in the host's memory, so outputs on a GPU cannot overlap them. An optimizer has
    // two for each parameter, which would be a third of the ranges that the overlap check sorts.
    const bool checks_numbers = std::any_of(all.begin(), all.end(), std::mem_fn(&Tensor::is_cpu));
    check_each([&](Item& item, TensorList inputs, const Tensor* like) {
      const TensorList outs = outs_of(item, all);
      IndexSet in_place;
      bool is_simple = like != nullptr;
      for (size_t j = 0; j < outs.size(); ++j) {
        const Tensor& out = outs[j];
        const auto is_out = [&](const Tensor& x) { return x.is_same(out); };
        const size_t i = std::find_if(inputs.begin(), inputs.end(), is_out) - inputs.begin();
        if (i < inputs.size()) in_place.set(i);
        if (!is_simple) continue;
        const ScalarType dtype = item.group->program->outputs[j].dtype;
        if (i < inputs.size() && out.dim() != 0 && out.scalar_type() == dtype) continue;
        check_like(out_name(outs, j), out, like->sym_sizes(), dtype, item.device);
        is_simple = has_data(out) && out.is_contiguous();
      }
      if (!is_simple) infer_shapes(item, inputs).check_outs(outs);
      // An item may overwrite its own input, but not one that other items share. So the overlap
      // check omits an unshared input that is exactly one of the outputs, and lists a shared one
      // once.
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (!checks_numbers && is_number(inputs[i])) continue;
        const auto is_this = [&](const Tensor& out) {
          return out.dim() == inputs[i].dim() && is_same_view(out, inputs[i]);
        };
        if (item.group->shared[i] ? item.at > 0
                                  : in_place[i] || std::any_of(outs.begin(), outs.end(), is_this))
          continue;
        read.push_back(inputs[i]);
        readers.emplace_back(&item, i);
      }
    });
    const auto written_name = [&](size_t at) {
      const auto is_before = [&](const Item& item) { return item.first_out <= at; };
      const Item& item = std::partition_point(items_.begin(), items_.end(), is_before)[-1];
      return Argument{kOp, "out", out_name(outs_of(item, all), at - item.first_out).index,
                      item.place};
    };
    const auto read_name = [&](size_t at) {
      const auto& [item, i] = readers[at];
      return Argument{kOp, "args", i, item->group->shared[i] ? -1 : item->place};
    };
    check_overlap({{{}, all, Reuse::never, written_name}, {{}, read, Reuse::never, read_name}});
  }

  void run(TensorList outs) {
    if (std::none_of(outs.begin(), outs.end(), has_data)) return;
    inputs_ = resolve_lazy_views(inputs_, held_);
    for (Item& item : items_) {
      if (!item.group->program->is_elementwise)
        naming(item, [&] { plan(item, outs_of(item, outs)); });
    }
    c10::SmallVector<at::Device, 2> done;
    for (const Item& item : items_) {
      if (std::find(done.begin(), done.end(), item.device) != done.end()) continue;
      done.push_back(item.device);
      run_on(item.device, outs);
    }
    for (const Tensor& out : outs) finish_writing(out);
  }

 private:
  // The returned list is valid only until the next call.
  TensorList inputs_of(const Item& item) {
    if (!item.own_inputs.empty()) return item.own_inputs;
    item_inputs_.clear();
    for (const ItemGroup::Column& column : item.group->columns)
      item_inputs_.push_back(inputs_[column.first + (column.length > 1 ? item.at : 0)]);
    return item_inputs_;
  }

  static TensorList outs_of(const Item& item, TensorList all) {
    return all.slice(item.first_out, item.group->program->outputs.size());
  }

  static bool all_have_data(TensorList inputs, TensorList outs) {
    return has_data(outs[0]) && std::all_of(inputs.begin(), inputs.end(), has_data);
  }

  // Calls `body`, and adds the item's number to its error.
  template <class Body>
  static void naming(const Item& item, Body body) {
    try {
      body();
    } catch (const c10::ValueError& error) {
      throw_for_item(error, item.place);
    } catch (const c10::TypeError& error) {
      throw_for_item(error, item.place);
    }
  }

  template <class Check>
  void check_each(Check check) {
    for (Item& item : items_) {
      naming(item, [&] {
        const TensorList inputs = inputs_of(item);
        const IndexSet checked = item.at > 0 ? item.group->shared : IndexSet();
        item.device = check_inputs(*item.group->program, inputs, checked);
        const Tensor* like = contiguous_input_of(*item.group->program, inputs);
        if (like) item.elements = like->numel();
        check(item, inputs, like);
      });
    }
  }

  const Transform& infer_shapes(Item& item, TensorList inputs) {
    return (item.form = &forms_.of(*item.group, inputs))->call();
  }

  void plan(Item& item, TensorList outs) {
    const TensorList inputs = inputs_of(item);
    if (!all_have_data(inputs, outs)) return;
    item.planned = &item.form->plan(inputs, outs);
    // Each round reads the numbers anew, so one that an earlier round may overwrite is copied.
    for (size_t i = 0; i < inputs.size() && item.device.is_cpu(); ++i) {
      const auto overwrites = [&](const Tensor& out) { return out.is_alias_of(inputs[i]); };
      if (!is_number(inputs[i]) || std::none_of(outs.begin(), outs.end(), overwrites)) continue;
      if (item.own_inputs.empty()) item.own_inputs = inputs.vec();
      item.own_inputs[i] = inputs[i].clone();
    }
  }

  // Items hold their buffers from round to round, so they run in waves that bound those.
  void run_on(at::Device device, TensorList outs) {
    std::optional<BatchLauncher> launcher;
    std::vector<Item*> wave;
    i64 bytes = 0;
    const auto run_wave = [&] {
      if (!launcher) launcher.emplace(device);
      run_in_rounds(wave, outs, *launcher);
      wave.clear(), bytes = 0;
    };
    for (Item& item : items_) {
      if (item.device != device) continue;
      if (item.form ? !all_have_data(inputs_of(item), outs_of(item, outs)) : !item.elements)
        continue;
      const i64 own = item.planned ? item.planned->buffer_bytes() : 0;
      if (bytes != 0 && bytes + own > kMaxQueuedBytes) run_wave();
      wave.push_back(&item), bytes += own;
    }
    if (!wave.empty()) run_wave();
  }

  // An item's launches must run in order, and a batch has no order. So round n holds the nth launch
  // of every item, and ends with a flush.
  void run_in_rounds(const std::vector<Item*>& items, TensorList outs, BatchLauncher& launcher) {
    for (size_t round = 0, rounds = 1; round < rounds; ++round) {
      for (Item* item : items)
        rounds = std::max(rounds, add_launch(*item, round, outs_of(*item, outs), launcher));
      launcher.flush();
    }
    for (Item* item : items) item->buffers.clear();
  }

  // Queues an item's launch for this round, if it has one. Returns the number of its launches.
  size_t add_launch(Item& item, size_t round, TensorList outs, BatchLauncher& launcher) {
    Program& program = *item.group->program;
    const TensorList inputs = inputs_of(item);
    RowSpace& space = space_;
    space.rank = space.count = space.loops = 0;
    const auto add = [&](Launch& launch, at::IntArrayRef arguments = {}) {
      for (int k = 0; k < space.count; ++k) {
        if (space.operand[k].role == Role::position && launch.operands[k].index != kIndexPositions)
          space.operand[k].address += u64(item.place) << kItemShift;
      }
      launcher.add(program, inputs, arguments, launch, space);
    };
    if (!item.form) {
      if (round == 0) add(make_contiguous_space(program, inputs, outs, item.elements, space));
      return 1;
    }
    if (!item.planned) {
      const Launches launches(program, item.form->call().shapes, inputs, outs,
                              BatchLauncher::is_scalar);
      if (round < launches.jobs.size()) {
        launches.make_space(launches.jobs[round], space);
        add(*launches.jobs[round].launch);
      }
      return launches.jobs.size();
    }
    std::deque<Plan::Kernel>& kernels = item.planned->plan().kernels;
    if (round < kernels.size()) {
      item.planned->prepare(round, inputs, outs, item.buffers, item.device);
      item.planned->make_space(kernels[round], {inputs, outs, item.buffers}, space);
      add(kernels[round].launch, item.planned->arguments(kernels[round]));
    }
    return kernels.size();
  }

  Launch& make_contiguous_space(Program& program, TensorList inputs, TensorList outs, i64 elements,
                                IterSpace& space) {
    const IndexSet scalar_inputs = indices_where(inputs, BatchLauncher::is_scalar);
    if (last_.program != &program || last_.scalar_inputs != scalar_inputs) {
      const IndexSet all = indices_where(outs, [](const Tensor&) { return true; });
      last_ = {&program, scalar_inputs, &program.launch({all, scalar_inputs})};
    }
    Launch& launch = *last_.launch;
    space.add_dim(elements);
    for (const Launch::Operand& x : launch.operands) {
      if (x.role == Role::position) {
        space.add(x.role, 0, 1).stride[0] = (program.source_inputs[x.index] & ~scalar_inputs).any();
        continue;
      }
      const Tensor& tensor = (x.role == Role::output ? outs : inputs)[x.index];
      space.add(x.role, address_of(tensor, x.role), x.element_size).stride[0] = x.element_size;
    }
    return launch;
  }

  TensorList inputs_;
  Tensors held_;
  std::vector<ItemGroup> groups_;
  ItemForms forms_;
  RowSpace space_;  // Each launch reuses this, because it is too large to construct for each.
  std::vector<Item> items_;
  size_t results_ = 0;
  BorrowedTensors item_inputs_;  // the list that inputs_of last returned
  struct {
    const Program* program = nullptr;
    IndexSet scalar_inputs;
    Launch* launch = nullptr;
  } last_;  // caches the launch of the previous contiguous item
};

}  // namespace

Tensors transform_many(TensorList inputs, Text programs, at::IntArrayRef counts,
                       at::IntArrayRef lengths, at::IntArrayRef places) {
  TransformMany lists(inputs, programs, counts, lengths, places);
  Tensors outs = lists.allocate();
  lists.run(outs);
  return outs;
}

void transform_many_out(TensorList inputs, Text programs, at::IntArrayRef counts,
                        at::IntArrayRef lengths, at::IntArrayRef places, TensorList out) {
  TransformMany lists(inputs, programs, counts, lengths, places);
  lists.check_outs(out);
  lists.run(out);
}

}  // namespace torchops::detail::ops
