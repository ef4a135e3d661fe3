// A thread takes an output point and a slice of its channels, and works out the taps once for all
// of them. dX is summed in float32 or better by atomics; dGrid and dTheta need none.
#include "grid_sample/exact_sums.cuh"

namespace onnx_ext::grid_sample {
namespace {

// Which point and channels a thread takes.
struct Layout {
  int slices;           // threads that share a point's channels: a power of two
  bool channels_first;  // whether neighbouring threads take neighbouring channels, or points
  int64_t image_pitch;  // points of an image, padded if blocks must not span images

  __host__ __device__ int points_in_block() const { return kBlock / slices; }

  __device__ int slice() const {
    return channels_first ? threadIdx.x % slices : threadIdx.x / points_in_block();
  }
  __device__ int point_in_block() const {
    return channels_first ? threadIdx.x / slices : threadIdx.x % points_in_block();
  }
  // From a thread to the one with the next slice of its point.
  __device__ int slice_stride() const { return channels_first ? 1 : points_in_block(); }

  int64_t blocks(int64_t batch) const { return ceil_div(batch * image_pitch, points_in_block()); }
};

template <class T, int D>
Layout choose_layout(const Problem<T, D>& p) {
  // Y and dY are planar. With channels-last X, four slices still leave a warp eight points, which
  // is a whole sector of those. Atomics into dX cost more than reads of dY, so they get the warp.
  const int most = p.channels_last ? (p.dx ? kWarp : 4) : kBlock / kWarp;
  Layout layout = {1, p.channels_last, p.points};
  // Planar channels are split only to fill the GPU, since each slice works out the taps again.
  constexpr int64_t kEnoughThreads = 1 << 19;
  while (layout.slices < most && 2 * layout.slices <= p.channels &&
         (p.channels_last || (p.batch * p.points * layout.slices < kEnoughThreads &&
                              8 * layout.slices <= p.channels))) {
    layout.slices *= 2;
  }
  if (p.affine && p.dwhere) {
    layout.image_pitch = ceil_div(p.points, layout.points_in_block()) * layout.points_in_block();
  }
  return layout;
}

// The calling thread's point.
template <class T, int D, int K>
struct Point {
  using A = Acc<T>;
  int64_t image, index;
  bool exists;
  A place[D];  // on the lattice, if the call is affine
  A weights[D][K], slopes[D][K], poison;
  int32_t pixels[D][K];  // negative where not inside

  __device__ Point(const Sampling<T, D, K>& s, const Layout& layout) : place{}, poison(0) {
    const int64_t flat = int64_t{blockIdx.x} * layout.points_in_block() + layout.point_in_block();
    image = flat / layout.image_pitch, index = flat - image * layout.image_pitch;
    exists = image < s.batch && index < s.points;
    if (!exists) return;
    int64_t rest = index;
    ONNX_EXT_UNROLL
    for (int a = 0; a < D; ++a) {
      if (!s.affine) break;
      const int64_t outer = a < D - 1 ? rest / s.out_size[a] : 0;
      place[a] = s.lattice[a](static_cast<A>(rest - outer * s.out_size[a])), rest = outer;
    }
    ONNX_EXT_UNROLL
    for (int a = 0; a < D; ++a) {
      const auto taps = locate(coordinate(s, a), s.axes[a]);
      poison += taps.poison;
      ONNX_EXT_UNROLL
      for (int k = 0; k < K; ++k) {
        pixels[a][k] = taps.inside[k] ? static_cast<int32_t>(taps.pixel[k]) : -1;
        weights[a][k] = taps.weight[k], slopes[a][k] = taps.slope[k];
      }
    }
  }

  __device__ A coordinate(const Problem<T, D>& p, int axis) const {
    if (!p.affine) return p.where[(image * p.points + index) * D + axis];
    A row[D + 1];
    ONNX_EXT_UNROLL
    for (int b = 0; b <= D; ++b) row[b] = p.where[(image * D + axis) * (D + 1) + b];
    return transform<D>(row, place);
  }

  __device__ A weight(int axis, int k) const { return weights[axis][k]; }
  __device__ A slope(int axis, int k) const { return slopes[axis][k]; }
  __device__ int64_t pixel(int axis, int k) const { return pixels[axis][k]; }
  __device__ bool inside(int axis, int k) const { return pixels[axis][k] >= 0; }

  // Where channel c starts in X or dX, and where this point's value of it lies in Y or dY.
  __device__ int64_t plane(const Problem<T, D>& p, int64_t c) const {
    return image * p.channels * p.pixels + c * p.channel_stride;
  }
  __device__ int64_t output(const Problem<T, D>& p, int64_t c) const {
    return (image * p.channels + c) * p.points + index;
  }

  template <bool kSlopes>
  __device__ Jet<A, D> sample(const Problem<T, D>& p, int64_t c) const {
    const auto read = [](const T* at) { return widen(load_constant(at)); };
    return interpolate<A, D, K, kSlopes>(
        *this, StridedPixels<T, decltype(read)>{p.x + plane(p, c), p.strides, read});
  }
};

template <class T, int D, int K>
__global__ void __launch_bounds__(kBlock, 1)
    sample(const __grid_constant__ Sampling<T, D, K> s, Layout layout) {
  const Point<T, D, K> point(s, layout);
  if (!point.exists) return;
  for (int64_t c = layout.slice(); c < s.channels; c += layout.slices) {
    round_into(s.y[point.output(s, c)], point.template sample<false>(s, c).value + point.poison);
  }
}

template <class A, int D>
struct ThetaSums {
  A values[D * (D + 1)];

  __device__ ThetaSums operator+(ThetaSums other) const {
    ONNX_EXT_UNROLL
    for (int i = 0; i < D * (D + 1); ++i) other.values[i] += values[i];
    return other;
  }
};

// `sums` is dX in the type that it is computed in, or null.
template <class T, int D, int K>
__global__ void __launch_bounds__(kBlock, 1)
    sample_backward(const __grid_constant__ Sampling<T, D, K> s, Layout layout, Acc<T>* sums,
                    double* theta_parts) {
  using A = Acc<T>;
  const Point<T, D, K> point(s, layout);
  A slopes[D] = {};
  for (int64_t c = layout.slice(); point.exists && c < s.channels; c += layout.slices) {
    const A dy = widen(load_constant(s.dy + point.output(s, c)));
    if (sums) {
      spread<D, K>(point, s.strides, point.plane(s, c), dy,
                   [&](int64_t at, A share) { atomicAdd(sums + at, share); });
    }
    if (K == 1 || !s.dwhere) continue;  // a nearest pixel does not move with its coordinate
    const Jet<A, D> jet = point.template sample<true>(s, c);
    ONNX_EXT_UNROLL
    for (int a = 0; a < D; ++a) slopes[a] += (jet.slope[a] + point.poison) * dy;
  }
  if (!s.dwhere) return;

  if (s.affine) {
    ThetaSums<A, D> theta;
    ONNX_EXT_UNROLL
    for (int i = 0; i < D * (D + 1); ++i) {
      const int b = i % (D + 1);
      theta.values[i] = slopes[i / (D + 1)] * (b < D ? point.place[b % D] : 1);
    }
    theta = block_reduce<kBlock>(theta);
    if (threadIdx.x != 0) return;
    ONNX_EXT_UNROLL
    for (int i = 0; i < D * (D + 1); ++i)
      theta_parts[int64_t{blockIdx.x} * D * (D + 1) + i] = theta.values[i];
    return;
  }

  __shared__ A of_slices[D][kBlock];
  if (layout.slices > 1) {
    ONNX_EXT_UNROLL
    for (int a = 0; a < D; ++a) of_slices[a][threadIdx.x] = slopes[a];
    __syncthreads();
  }
  if (!point.exists || layout.slice() != 0) return;
  ONNX_EXT_UNROLL
  for (int a = 0; a < D; ++a) {
    for (int i = 1; i < layout.slices; ++i)
      slopes[a] += of_slices[a][threadIdx.x + i * layout.slice_stride()];
    s.dwhere.set((point.image * s.points + point.index) * D + a, slopes[a]);
  }
}

// A block adds up one element of dTheta.
template <class T>
__global__ void __launch_bounds__(kBlock)
    finish_theta(Companion<T> dtheta, const double* parts, int64_t parts_each, int width) {
  const int64_t image = blockIdx.x / width, element = blockIdx.x % width;
  const double sum =
      block_sum<kBlock>(parts + image * parts_each * width + element, parts_each, width);
  if (threadIdx.x == 0) dtheta.set(blockIdx.x, static_cast<Acc<T>>(sum));
}

// An infinite or NaN dY has no fixed point. It goes to `sums`, where order does not matter for it.
template <class T, int D, int K>
__global__ void __launch_bounds__(kBlock, 1)
    spread_exactly(const __grid_constant__ Sampling<T, D, K> s, Layout layout, Acc<T>* sums,
                   ExactSums<Acc<T>> exact) {
  using A = Acc<T>;
  const Point<T, D, K> point(s, layout);
  if (!point.exists || point.poison != 0) return;
  for (int64_t c = layout.slice(); c < s.channels; c += layout.slices) {
    const A dy = widen(s.dy[point.output(s, c)]);
    const bool finite = abs(dy) < kInfinity<A>;
    const A scaled = ldexp(dy, exact.shift(point.image * s.channels + c));
    spread<D, K>(point, s.strides, point.plane(s, c), scaled, [&](int64_t at, A share) {
      finite ? exact.add(at, share) : static_cast<void>(atomicAdd(sums + at, share));
    });
  }
}

template <class T, int D>
__global__ void __launch_bounds__(kBlock) finish_dx(const __grid_constant__ Problem<T, D> p,
                                                    const Acc<T>* sums, ExactSums<Acc<T>> exact) {
  Team<kBlock>{1}.for_items(p.batch * p.channels * p.pixels, [&](int64_t i, bool active) {
    if (!active) return;
    Acc<T> sum = sums[i];
    if (exact.limbs) {
      const int64_t c = i / p.channel_stride % p.channels;
      sum += exact.total(i, i / (p.channels * p.pixels) * p.channels + c);
    }
    round_into(p.dx[i], sum);
  });
}

template <class T, int D, int K>
void launch_backward(const Sampling<T, D, K>& s, bool deterministic, const Stream& stream) {
  using A = Acc<T>;
  const Layout layout = choose_layout(s);
  const int64_t blocks = layout.blocks(s.batch), size = s.dx ? s.batch * s.channels * s.pixels : 0;
  A* sums = stream.zero(kIsNarrow<T> ? stream.scratch<A>(size) : reinterpret_cast<A*>(s.dx), size);

  ExactSums<A> exact = {};
  if (deterministic && size > 0) {
    exact = make_exact_sums(s, stream);
    stream.launch(spread_exactly<T, D, K>, blocks, kBlock, s, layout, sums, exact);
  }
  const bool theta = s.affine && s.dwhere;
  double* theta_parts = stream.scratch<double>(theta ? blocks * D * (D + 1) : 0);
  if (s.dwhere || (size > 0 && !deterministic)) {
    stream.launch(sample_backward<T, D, K>, blocks, kBlock, s, layout,
                  deterministic ? nullptr : sums, theta_parts);
  }
  if (theta) {
    stream.launch(finish_theta<T>, s.batch * D * (D + 1), kBlock, s.dwhere, theta_parts,
                  layout.blocks(1), D * (D + 1));
  }
  if (kIsNarrow<T> || deterministic) {
    const Problem<T, D>& p = s;
    stream.launch(finish_dx<T, D>, Team<kBlock>{1}.blocks(size), kBlock, p, sums, exact);
  }
}

}  // namespace

template <>
void Sampler::run<Backend::cuda>(const Call& call) const {
  dispatch_sampling(*this, call, [&]<class T, int D, int K>(const Sampling<T, D, K>& s) {
    const Stream stream(call.executor);
    if (s.dx || s.dwhere) return launch_backward(s, deterministic, stream);
    const Layout layout = choose_layout(s);
    if (s.y) stream.launch(sample<T, D, K>, layout.blocks(s.batch), kBlock, s, layout);
  });
}

}  // namespace onnx_ext::grid_sample
