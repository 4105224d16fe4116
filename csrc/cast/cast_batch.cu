// Many casts in few launches.
#include <list>

#include "../engine/cuda/batch_plan.h"
#include "../engine/cuda/batches.cuh"
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {
namespace {

// The queues for loops of up to so many dimensions: one for each functor.
template <int Rank>
class CastQueues {
 public:
  void add(const CastRule& rule, const Loop& loop, Stream stream) {
    Waiting& found = waiting_for(rule, stream);
    found.queue.template add_strided<Entry>(loop, found.lanes);
  }

  void flush() {
    for (Waiting& each : waiting_) each.queue.flush();
  }

 private:
  using Entry = Nest<kCastOperands, Rank>;

  struct Waiting {
    CastRule rule;
    int lanes;
    Queue queue;
  };

  Waiting& waiting_for(const CastRule& rule, Stream stream) {
    for (Waiting& each : waiting_) {
      const CastRule& own = each.rule;
      if (own.from == rule.from && own.scaling == rule.scaling && own.scale_type == rule.scale_type)
        return each;
    }
    const auto add_queue = [&](const auto& functor) {
      using F = std::decay_t<decltype(functor)>;
      const auto start_batch = [functor, stream](u32 blocks, u32, const void* batch) {
        start(batch_kernel<F, Entry>, blocks, 0, stream, {&functor, batch});
      };
      waiting_.push_back({rule, F::gpu_lanes, Queue(sizeof(Entry), start_batch)});
    };
    if constexpr (Rank == 1) with_general_cast(rule, add_queue);
    else with_any_size_cast(rule, add_queue);
    return waiting_.back();
  }

  std::list<Waiting> waiting_;
};

}  // namespace

struct CastBatch::Queues {
  Stream stream;
  CastQueues<1> runs;
  CastQueues<4> strided;
};

CastBatch::CastBatch(Stream stream) : queues_(new Queues{stream, {}, {}}) {}

CastBatch::~CastBatch() = default;

void CastBatch::add(const CastRule& rule, const Loop& loop) {
  const Stream stream = queues_->stream;
  if (fits_one_launch(loop, 1, 1)) {
    queues_->runs.add(rule, loop, stream);
  } else if (loop.rank <= 4 && loop.elements() <= kLaunchAloneAbove) {
    queues_->strided.add(rule, loop, stream);
  } else {
    cast(rule, loop, stream);
  }
}

void CastBatch::finish() {
  queues_->runs.flush();
  queues_->strided.flush();
}

}  // namespace torchops::detail::cuda
