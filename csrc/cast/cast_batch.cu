// Implements CastBatch, which runs many GPU casts in few launches.
#include <list>

#include "../engine/cuda/batch_plan.h"
#include "../engine/cuda/batches.cuh"
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {
namespace {

// Holds one queue for each distinct functor, for iteration spaces of up to `Rank` dimensions.
template <int Rank>
class CastQueues {
 public:
  void add(const CastRule& rule, const IterSpace& space, Stream stream) {
    Pending& found = pending_for(rule, stream);
    found.queue.template add_strided<Entry>(space, found.pack_size);
  }

  void flush() {
    for (Pending& each : pending_) each.queue.flush();
  }

 private:
  using Entry = StridedParams<kCastOperands, Rank>;

  struct Pending {
    CastRule rule;
    int pack_size;
    Queue queue;
  };

  Pending& pending_for(const CastRule& rule, Stream stream) {
    for (Pending& each : pending_) {
      const CastRule& own = each.rule;
      if (own.from == rule.from && own.scaling == rule.scaling && own.scale_type == rule.scale_type)
        return each;
    }
    const auto add_queue = [&](const auto& functor) {
      using F = std::decay_t<decltype(functor)>;
      const auto launch_batch = [functor, stream](u32 blocks, u32, const void* batch) {
        launch_kernel(batch_kernel<F, Entry>, blocks, 0, stream, {&functor, batch});
      };
      pending_.push_back({rule, F::gpu_pack_size, Queue(sizeof(Entry), launch_batch)});
    };
    if constexpr (Rank == 1) with_general_cast(rule, add_queue);
    else with_any_size_cast(rule, add_queue);
    return pending_.back();
  }

  std::list<Pending> pending_;
};

}  // namespace

struct CastBatch::Queues {
  Stream stream;
  CastQueues<1> runs;
  CastQueues<4> strided;
};

CastBatch::CastBatch(Stream stream) : queues_(new Queues{stream, {}, {}}) {}

CastBatch::~CastBatch() = default;

void CastBatch::add(const CastRule& rule, const IterSpace& space) {
  const Stream stream = queues_->stream;
  if (fits_one_launch(space, 1, 1)) {
    queues_->runs.add(rule, space, stream);
  } else if (space.rank <= 4 && space.elements() <= kLaunchAloneAbove) {
    queues_->strided.add(rule, space, stream);
  } else {
    cast(rule, space, stream);
  }
}

void CastBatch::finish() {
  queues_->runs.flush();
  queues_->strided.flush();
}

}  // namespace torchops::detail::cuda
