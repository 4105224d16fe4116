// Many casts in few launches. The loops travel as kernel arguments, so nothing is copied to the
// device beforehand and a CUDA graph can hold the launch.
#include <vector>

#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {
namespace {

using RunBatch = Batch<Nest<kCastOperands, 1>>;
using StridedBatch = Batch<Nest<kCastOperands, 4>>;

// The loops that wait for one functor.
template <class BatchType>
struct Queue {
  CastRule rule;
  int lanes;
  BatchType batch;

  template <class Visit>
  void with_functor(Visit&& visit) const {
    if constexpr (same<BatchType, RunBatch>) with_general_cast(rule, visit);
    else with_any_size_cast(rule, visit);
  }

  explicit Queue(const CastRule& rule) : rule(rule) {
    with_functor([&](const auto& functor) { lanes = std::decay_t<decltype(functor)>::gpu_lanes; });
  }

  bool serves(const CastRule& other) const {
    return rule.from == other.from && rule.scaling == other.scaling &&
           rule.scale_type == other.scale_type;
  }

  void add(const Loop& loop, Stream stream) {
    plan_batched(batch, loop, lanes);
    if (batch.count == batch.capacity) flush(stream);
  }

  void flush(Stream stream) {
    if (batch.count == 0) return;
    with_functor([&](const auto& functor) {
      start(batch_kernel<std::decay_t<decltype(functor)>, BatchType>, batch.ends[batch.count - 1],
            0, stream, {&functor, &batch});
    });
    batch.count = 0;
  }
};

template <class BatchType>
using QueueList = std::vector<std::unique_ptr<Queue<BatchType>>>;

template <class BatchType>
Queue<BatchType>& queue_for(QueueList<BatchType>& queues, const CastRule& rule) {
  for (const auto& queue : queues) {
    if (queue->serves(rule)) return *queue;
  }
  return *queues.emplace_back(std::make_unique<Queue<BatchType>>(rule));
}

}  // namespace

struct CastBatch::Queues {
  Stream stream;
  QueueList<RunBatch> runs;
  QueueList<StridedBatch> strided;
};

CastBatch::CastBatch(Stream stream) : queues_(new Queues{stream, {}, {}}) {}

CastBatch::~CastBatch() = default;

void CastBatch::add(const CastRule& rule, const Loop& loop) {
  const Stream stream = queues_->stream;
  if (fits_one_launch(loop, 1, 1)) {
    queue_for(queues_->runs, rule).add(loop, stream);
  } else if (loop.rank <= 4 && loop.elements() <= kLaunchAloneAbove) {
    queue_for(queues_->strided, rule).add(loop, stream);
  } else {
    cast(rule, loop, stream);
  }
}

void CastBatch::finish() {
  for (const auto& queue : queues_->runs) queue->flush(queues_->stream);
  for (const auto& queue : queues_->strided) queue->flush(queues_->stream);
}

}  // namespace torchops::detail::cuda
