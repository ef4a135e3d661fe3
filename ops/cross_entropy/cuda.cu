// A team takes a position: a few lanes for ten classes, a block for a vocabulary, one thread where
// classes are strided. One pass finds the peak and the sums together; a second, over what is still
// in the cache, writes the gradient.
#include "core/loss.cuh"
#include "core/packs.cuh"
#include "cross_entropy/math.h"

namespace onnx_ext::cross_entropy {
namespace {

// The arguments are at most 0, where the fast exponential's error is far below the sum's rounding.
__device__ inline float decay(float x) { return __expf(x); }
__device__ inline double decay(double x) { return exp(x); }

struct Sums {
  double exponentials, mass, gap;

  __device__ Sums operator+(Sums other) const {
    return {exponentials + other.exponentials, mass + other.mass, gap + other.gap};
  }
};

// Online softmax: sums relative to the largest logit so far.
template <class A>
struct Running {
  A peak = std::numeric_limits<A>::lowest();  // finite, so that a logit of -inf adds 0, not NaN
  Sums sums = {};

  __device__ void raise(A to) {
    sums.exponentials *= exp(peak - to);
    sums.gap += Position<double>::weigh(sums.mass, static_cast<double>(to) - peak);
    peak = to;
  }

  template <int N>
  __device__ void add_logits(const Pack<A, N>& x) {
    A most = x[0], sum = 0;
    ONNX_EXT_UNROLL
    for (int i = 1; i < N; ++i) most = max(most, x[i]);
    if (most > peak) {
      raise(most);
      // Beside the peak's own 1, small terms survive only in float64.
      ONNX_EXT_UNROLL
      for (int i = 0; i < N; ++i) sums.exponentials += decay(x[i] - peak);
      return;
    }
    ONNX_EXT_UNROLL
    for (int i = 0; i < N; ++i) sum += decay(x[i] - peak);
    sums.exponentials += sum;
  }

  template <int N>
  __device__ void add_masses(const Pack<A, N>& q, const Pack<A, N>& x) {
    Position<A> part = {peak, 0, 0, 0};
    ONNX_EXT_UNROLL
    for (int i = 0; i < N; ++i) part.add_mass(q[i], x[i]);
    sums.mass += part.mass, sums.gap += part.gap;
  }
};

// One thread's classes of one position, when they are contiguous.
template <class T>
struct Row {
  int64_t origin, classes;
  int rank, threads;

  __device__ Row(const Problem<T>& p, int64_t position, int team_rank, int team_size)
      : origin(position * p.classes), classes(p.classes), rank(team_rank), threads(team_size) {}

  __device__ int64_t offset(int64_t c) const { return origin + c; }

  template <class Body>
  __device__ void for_classes(bool backwards, const Body& body) const {
    for_packs<T>(
        origin, origin + classes, rank, threads,
        [&](int64_t i, auto count) { body(i - origin, count); }, backwards);
  }
  template <int N, class U>
  __device__ auto load(const U* tensor, int64_t c) const {
    return load_pack<N>(tensor + offset(c));
  }
  template <int N>
  __device__ void store(const Pack<Acc<T>, N>& values, T* tensor, int64_t c) const {
    store_pack(values, tensor + offset(c));
  }
};

// The same when they are strided. A warp reads neighbouring positions, four classes ahead.
template <class T>
struct Column {
  int64_t origin, classes, stride;

  __device__ Column(const Problem<T>& p, int64_t position, int, int)
      : origin(position / p.inner * p.classes * p.inner + position % p.inner),
        classes(p.classes),
        stride(p.inner) {}

  __device__ int64_t offset(int64_t c) const { return origin + c * stride; }

  template <class Body>
  __device__ void for_classes(bool, const Body& body) const {
    int64_t c = 0;
    for (; c + 4 <= classes; c += 4) body(c, Count<4>());
    for (; c < classes; ++c) body(c, Count<1>());
  }
  template <int N, class U>
  __device__ auto load(const U* tensor, int64_t c) const {
    Pack<Acc<T>, N> values;
    ONNX_EXT_UNROLL
    for (int i = 0; i < N; ++i) values[i] = widen(tensor[offset(c + i)]);
    return values;
  }
  template <int N>
  __device__ void store(const Pack<Acc<T>, N>& values, T* tensor, int64_t c) const {
    ONNX_EXT_UNROLL
    for (int i = 0; i < N; ++i) round_into(tensor[offset(c + i)], values[i]);
  }
};

template <int N, class T, class Line>
__device__ Pack<Acc<T>, N> dense_masses(const Problem<T>& p, const Line& line, int64_t c) {
  Pack<Acc<T>, N> q = {};
  if (!p.indexed)
    q = p.probabilities.visit([&](auto* all) { return line.template load<N>(all, c); });
  ONNX_EXT_UNROLL
  for (int i = 0; i < N; ++i) q[i] = p.dense_mass(q[i], p.weight_of(c + i));
  return q;
}

// A position's share of the mean's denominator. A class out of range has no weight to look up.
template <class T>
__device__ double share_of_mean(const Problem<T>& p, int64_t position) {
  if (!p.indexed) return p.classes > 0;
  const int64_t label = p.labels[position];
  return label == p.ignore_index ? 0 : p.in_range(label) ? p.weight_of(label) : 1;
}

// The gradient of a mean needs the denominator first.
template <class T>
__global__ void __launch_bounds__(kBlock)
    weigh_labels(const __grid_constant__ Problem<T> p, double* parts) {
  double sum = 0;
  Team<kBlock>{1}.for_items(p.positions(), [&](int64_t position, bool active) {
    if (active) sum += share_of_mean(p, position);
  });
  sum = block_reduce<kBlock>(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

template <class T, class Line, bool kDense, int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    cross_entropy(const __grid_constant__ Problem<T> p, Team<kThreads> team, const double* weights,
                  int weight_parts, const __grid_constant__ Tallies<T> tallies) {
  using A = Acc<T>;
  const auto factor =
      static_cast<A>(p.factor(weights ? block_sum<kThreads>(weights, weight_parts) : p.count()));
  Tally tally = {};
  team.for_items(p.positions(), [&](int64_t position, bool active) {
    const Line line(p, position, team.rank(), team.size);
    const int64_t label = p.indexed ? p.labels[position] : -1;
    const bool counted = active && !(p.indexed && label == p.ignore_index);

    Running<A> running;
    if (counted) {
      line.for_classes(false, [&](int64_t c, auto count) {
        constexpr int N = decltype(count)::value;
        const auto x = line.template load<N>(p.logits, c);
        running.add_logits(x);
        if constexpr (kDense) running.add_masses(dense_masses<N>(p, line, c), x);
      });
    }
    running.raise(team.reduce(running.peak, Larger()));
    const Sums sums = team.reduce(running.sums);
    Position<A> at = {running.peak, static_cast<A>(sums.exponentials - 1),
                      static_cast<A>(sums.mass), static_cast<A>(sums.gap)};
    A spike = 0;
    if (counted && p.indexed) {
      // Raising an error would cost a synchronisation, so a class out of range shows as NaN.
      spike = p.in_range(label) ? p.spike(label) : kNaN<A>;
      at.add_mass(spike, p.in_range(label) ? widen(p.logits[line.offset(label)]) : spike);
    }
    if (!active) return;
    if (team.rank() == 0) {
      const A loss = counted ? at.loss() : 0;
      if (p.items()) p.items()[position] = loss;
      tally = tally + Tally{loss, share_of_mean(p, position)};
    }

    if (!p.gradient) return;
    const Slope<A> slope(at, factor * p.upstream(position));
    line.for_classes(true, [&](int64_t c, auto count) {
      constexpr int N = decltype(count)::value;
      Pack<A, N> gradient = {};
      if (counted) {
        const auto x = line.template load<N>(p.logits, c);
        if constexpr (kDense) gradient = dense_masses<N>(p, line, c);
        const int hit = static_cast<int>(clamp<int64_t>(label - c, -1, N));
        ONNX_EXT_UNROLL
        for (int i = 0; i < N; ++i) {
          gradient[i] = slope(decay(x[i] - at.peak), gradient[i] + (i == hit ? spike : 0));
        }
      }
      line.store(gradient, p.gradient, c);
    });
  });
  tallies.template hand_in<kThreads>(tally);
}

template <class Line, class T, int kThreads>
void launch(const Problem<T>& p, Team<kThreads> team, const Stream& stream) {
  const bool weigh_first = p.gradient && p.indexed && p.reduction == Reduction::mean;
  const int parts = weigh_first ? min<int64_t>(ceil_div(p.positions(), 4 * kBlock), kBlock) : 0;
  double* weights = stream.scratch<double>(parts);
  stream.launch(weigh_labels<T>, parts, kBlock, p, weights);

  const int64_t blocks = team.blocks(p.positions());
  const Tallies<T> tallies(p, stream, blocks);
  stream.launch(
      p.dense ? cross_entropy<T, Line, true, kThreads> : cross_entropy<T, Line, false, kThreads>,
      blocks, kThreads, p, team, weights, parts, tallies);
  tallies.finish(stream);
}

}  // namespace

template <>
void CrossEntropyLoss::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    const Stream stream(call.executor);
    if (p.inner != 1) return launch<Column<T>>(p, Team<kBlock>{1}, stream);
    const int64_t threads = ceil_div(p.classes, 4 * kPack<T>);
    // Larger blocks keep fewer long rows in flight, so that the cache still has them for the
    // gradient. They leave too few registers for float64.
    if constexpr (sizeof(T) < 8) {
      if (threads >= kLargeBlock) return launch<Row<T>>(p, Team<kLargeBlock>{kLargeBlock}, stream);
    }
    launch<Row<T>>(p, Team<kBlock>::of(threads), stream);
  });
}

}  // namespace onnx_ext::cross_entropy
