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
  ItemForm* form = nullptr;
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
    for (Item& item : items_) {
      const TensorList inputs = inputs_of(item);
      find_form(item, inputs, {});
      if (item.form->call) {
        naming(item, [&] {
          for (Tensor& out : item.form->call->allocate()) outs.push_back(std::move(out));
        });
        continue;
      }
      const Tensor& like = *contiguous_input_of(*item.group->program, inputs);
      for (const Program::Output& output : item.group->program->outputs)
        outs.push_back(
            ops::allocate(like.sizes(), like.strides(), output.dtype, item.form->device));
    }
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
    for (Item& item : items_) {
      const TensorList inputs = inputs_of(item);
      find_form(item, inputs, outs_of(item, all));
      // An item may overwrite its own input, but not one that other items share. So the overlap
      // check omits an unshared input that is exactly one of the outputs, and lists a shared one
      // once.
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (item.group->shared[i] ? item.at > 0 : item.form->in_place[i]) continue;
        if (!checks_numbers && is_number(inputs[i])) continue;
        read.push_back(inputs[i]);
        readers.emplace_back(&item, i);
      }
    }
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
    for (ItemForm& form : forms_.all) plan(form, outs);
    c10::SmallVector<at::Device, 2> done;
    for (const ItemForm& form : forms_.all) {
      if (std::find(done.begin(), done.end(), form.device) != done.end()) continue;
      done.push_back(form.device);
      run_on(form.device, outs);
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

  // Gives an item its form, and checks the item if it is that form's first.
  void find_form(Item& item, TensorList inputs, TensorList outs) {
    item.form = &forms_.add(&item - items_.data(), *item.group, inputs, outs);
    if (item.form->items.size() == 1) naming(item, [&] { check(item, inputs, outs); });
  }

  static void check(const Item& item, TensorList inputs, TensorList outs) {
    ItemForm& form = *item.form;
    const Program& program = *item.group->program;
    form.device = check_inputs(program, inputs, item.at > 0 ? item.group->shared : IndexSet());
    const Tensor* like = contiguous_input_of(program, inputs);
    for (size_t j = 0; j < outs.size() && like; ++j) {
      check_like(out_name(outs, j), outs[j], like->sym_sizes(), program.outputs[j].dtype,
                 form.device);
      if (!has_data(outs[j]) || !outs[j].is_contiguous()) like = nullptr;
    }
    if (like) {
      form.elements = like->numel();
    } else {
      form.inputs = inputs.vec();
      form.call = std::make_unique<Transform>(item.group->program, form.inputs);
      if (!outs.empty()) form.call->check_outs(outs);
    }
    form.in_place = indices_where(inputs, [&](const Tensor& x) {
      return std::any_of(outs.begin(), outs.end(), [&](const Tensor& out) {
        return out.dim() == x.dim() && is_same_view(out, x);
      });
    });
  }

  void plan(ItemForm& form, TensorList all) {
    const Item& first = items_[form.items[0]];
    const TensorList inputs = inputs_of(first), outs = outs_of(first, all);
    form.has_work = form.call
                        ? has_data(outs[0]) && std::all_of(inputs.begin(), inputs.end(), has_data)
                        : form.elements != 0;
    Program& program = *first.group->program;
    if (!form.has_work || program.is_elementwise) return;
    naming(first, [&] { form.planned.emplace(program, form.call->shapes, inputs, outs); });
    if (!form.device.is_cpu()) return;
    for (const size_t index : form.items) copy_overwritten_numbers(items_[index], all);
  }

  // Each round reads the numbers anew, so one that an earlier round may overwrite is copied.
  void copy_overwritten_numbers(Item& item, TensorList all) {
    const TensorList inputs = inputs_of(item), outs = outs_of(item, all);
    for (size_t i = 0; i < inputs.size(); ++i) {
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
    for (const ItemForm& form : forms_.all) {
      if (form.device != device || !form.has_work) continue;
      const i64 own = form.planned ? form.planned->buffer_bytes() : 0;
      for (const size_t index : form.items) {
        if (bytes != 0 && bytes + own > kMaxQueuedBytes) run_wave();
        wave.push_back(&items_[index]), bytes += own;
      }
    }
    if (!wave.empty()) run_wave();
  }

  // An item's launches must run in order, and a batch has no order. So round n holds the nth launch
  // of every item, and ends with a flush.
  void run_in_rounds(const std::vector<Item*>& items, TensorList outs, BatchLauncher& launcher) {
    for (size_t round = 0, rounds = 1; round < rounds; ++round) {
      const ItemForm* last = nullptr;
      for (Item* item : items) {
        const bool repeats = std::exchange(last, item->form) == item->form;
        rounds = std::max(rounds, add_launch(*item, round, repeats, outs, launcher));
      }
      launcher.flush();
    }
    for (Item* item : items) item->buffers.clear();
  }

  // Queues an item's launch for this round, if it has one, and returns the number of its launches.
  // With `repeats`, the last call had an item of the same form, whose space is still in `space_`.
  size_t add_launch(Item& item, size_t round, bool repeats, TensorList all,
                    BatchLauncher& launcher) {
    Program& program = *item.group->program;
    const ItemForm& form = *item.form;
    const TensorList inputs = inputs_of(item), outs = outs_of(item, all);
    RowSpace& space = space_;
    if (form.call && !form.planned) repeats = false;
    if (!repeats) space.rank = space.count = space.loops = 0;

    // Moves the space to this item's tensors and random bits, and queues it.
    const auto add = [&](Launch& launch, const auto& address_of_operand) {
      for (int k = 0; k < space.count; ++k) {
        const Launch::Operand& x = launch.operands[k];
        const bool is_random = x.role == Role::position && x.index != kIndexPositions;
        const u64 base = is_random ? u64(item.place) << kItemShift : address_of_operand(x);
        if (!repeats) offsets_[k] = space.operand[k].address - (is_random ? 0 : base);
        space.operand[k].address = base + offsets_[k];
      }
      launcher.add(program, inputs, arguments_, launch, space, repeats);
    };
    if (!form.planned) arguments_.clear();
    if (!form.call) {
      if (round > 0) return 1;
      if (!repeats) launch_ = &make_contiguous_space(program, inputs, outs, form.elements, space);
      add(*launch_, [&](const Launch::Operand& x) {
        return address_of((x.role == Role::output ? outs : inputs)[x.index], x.role);
      });
      return 1;
    }
    if (!form.planned) {
      const Launches launches(program, form.call->shapes, inputs, outs, BatchLauncher::is_scalar);
      if (round < launches.jobs.size()) {
        launches.make_space(launches.jobs[round], space);
        add(*launches.jobs[round].launch, [](const Launch::Operand&) { return u64(); });
      }
      return launches.jobs.size();
    }
    std::deque<Plan::Kernel>& kernels = form.planned->plan().kernels;
    if (round < kernels.size()) {
      form.planned->prepare(round, inputs, outs, item.buffers, form.device);
      const PlanTensors tensors{inputs, outs, item.buffers};
      if (!repeats) {
        form.planned->make_space(kernels[round], tensors, space);
        arguments_ = form.planned->arguments(kernels[round]);
      }
      add(kernels[round].launch, [&](const Launch::Operand& x) { return tensors.base_of(x); });
    }
    return kernels.size();
  }

  static Launch& make_contiguous_space(Program& program, TensorList inputs, TensorList outs,
                                       i64 elements, IterSpace& space) {
    const IndexSet scalar_inputs = indices_where(inputs, BatchLauncher::is_scalar);
    const IndexSet all = indices_where(outs, [](const Tensor&) { return true; });
    Launch& launch = program.launch({all, scalar_inputs});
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
  std::vector<Item> items_;
  size_t results_ = 0;
  BorrowedTensors item_inputs_;  // the list that inputs_of last returned

  // These describe the launch that was last queued. Each operand lies `offsets_` from its tensor's
  // address. Only a contiguous item sets `launch_`.
  RowSpace space_;
  u64 offsets_[kMaxOperands];
  at::DimVector arguments_;
  Launch* launch_ = nullptr;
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
