// The last step of a loss on the GPU: from each block's sum to the reduced loss, in a fixed order.
#pragma once

#include "core/device.cuh"
#include "core/loss.h"

namespace onnx_ext {

struct Tally {
  double loss, denominator;

  __device__ Tally operator+(Tally other) const {
    return {loss + other.loss, denominator + other.denominator};
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock)
    finish_loss(LossView<T> view, const Tally* parts, int64_t count) {
  const Tally total = block_sum<kBlock>(parts, count);
  if (threadIdx.x == 0) view.finish(total.loss, total.denominator);
}

// Collects the threads' tallies. A launch of one block finishes the loss itself.
template <class T>
class Tallies {
 public:
  Tallies(const LossView<T>& view, const Stream& stream, int64_t blocks)
      : view_(view),
        blocks_(blocks),
        wanted_(view.loss && view.reduction != Reduction::none),
        parts_(stream.scratch<Tally>(wanted_ && blocks > 1 ? blocks : 0)) {}

  // Every thread calls this once, last.
  template <int kThreads>
  __device__ void hand_in(Tally tally) const {
    if (!wanted_) return;
    tally = block_reduce<kThreads>(tally);
    if (threadIdx.x != 0) return;
    if (parts_) {
      parts_[blockIdx.x] = tally;
    } else {
      view_.finish(tally.loss, tally.denominator);
    }
  }

  void finish(const Stream& stream) const {
    if (wanted_ && blocks_ != 1) stream.launch(finish_loss<T>, 1, kBlock, view_, parts_, blocks_);
  }

 private:
  LossView<T> view_;
  int64_t blocks_;
  bool wanted_;
  Tally* parts_;
};

}  // namespace onnx_ext
