// Checks and unpacks the flattened arguments of transform_many. An item is one call of a program,
// and items that share a program form a group.
//
// `programs` holds each group's program, separated by tabs, and `counts` its number of items. For
// each input of its program a group has a column of tensors: one for all its items, or one for
// each. `inputs` holds the columns end to end, and `lengths` their lengths. `places` holds each
// item's number, which names it in messages and selects its random bits.
#pragma once

#include "checks.h"
#include "program.h"

namespace torchops::detail::ops {

struct ItemGroup {
  struct Column {
    size_t first, length;  // a slice of `inputs`, of length 1 or `count`
  };

  std::shared_ptr<Program> program;
  size_t count;
  c10::SmallVector<Column, 16> columns;  // one for each of the program's inputs
  IndexSet shared;                       // the inputs that are one tensor for several items
};

inline std::vector<ItemGroup> item_groups_of(TensorList inputs, std::string_view programs,
                                             at::IntArrayRef counts, at::IntArrayRef lengths,
                                             at::IntArrayRef places) {
  const auto require = [](bool holds, const char* name, const char* wanted) {
    TORCH_CHECK_VALUE(holds, (Argument{"transform_many", name}), " must hold ", wanted);
  };
  std::vector<ItemGroup> groups;
  groups.reserve(counts.size());
  size_t tensors = 0, items = 0;
  for (const int64_t count : counts) {
    require(count > 0, "counts", "positive numbers");
    require(!programs.empty(), "programs", "a program for each count");
    const std::string_view text = programs.substr(0, programs.find('\t'));
    programs.remove_prefix(std::min(text.size() + 1, programs.size()));
    ItemGroup& group = groups.emplace_back(ItemGroup{Program::find(text), size_t(count)});
    items += count;
    require(items <= places.size(), "places", "a number for each item");
    for (size_t k = 0; k < group.program->inputs.size(); ++k, lengths = lengths.slice(1)) {
      require(!lengths.empty() && (lengths[0] == 1 || lengths[0] == count), "lengths",
              "1 or the count for each input of each program");
      group.shared[k] = lengths[0] < count;
      group.columns.push_back({tensors, size_t(lengths[0])});
      tensors += lengths[0];
    }
  }
  require(programs.empty(), "programs", "a program for each count");
  require(lengths.empty(), "lengths", "1 or the count for each input of each program");
  require(items == places.size(), "places", "a number for each item");
  require(tensors == inputs.size(), "inputs", "as many tensors as the lengths add up to");
  return groups;
}

}  // namespace torchops::detail::ops
