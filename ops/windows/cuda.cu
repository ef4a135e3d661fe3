// A thread takes one element of the output and gathers for it, so there are no atomics.
#include "core/packs.cuh"
#include "windows/math.h"

namespace onnx_ext::windows {
namespace {

// Calls body(plane, index) for each of `size` elements of each plane.
template <class T, class Body>
__device__ void for_elements(const Problem<T>& p, int64_t size, const Body& body) {
  Team<kBlock>{1}.for_items(p.planes() * size, [&](int64_t i, bool active) {
    if (active) body(i / size, static_cast<int32_t>(i % size));
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock, 1) unfold(const __grid_constant__ Problem<T> p) {
  for_elements(p, p.windows, [&](int64_t plane, int32_t window) {
    T* to = p.out + p.column(plane / p.channels, plane % p.channels, 0) + window;
    for (int32_t tap = 0; tap < p.taps; ++tap, to += p.batch * p.windows) {
      const int32_t pixel = p.pixel_of(window, tap);
      *to = pixel < 0 ? T{} : load_constant(p.in + plane * p.pixels + pixel);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock, 1) fold(const __grid_constant__ Problem<T> p) {
  for_elements(p, p.pixels, [&](int64_t plane, int32_t pixel) {
    const T* columns = p.in + p.column(plane / p.channels, plane % p.channels, 0);
    Acc<T> sum = 0;
    p.for_readers(pixel, [&](int64_t window, int64_t tap) {
      sum += widen(columns[tap * p.batch * p.windows + window]);
    });
    round_into(p.out[plane * p.pixels + pixel], sum);
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    window_max(const __grid_constant__ Problem<T> p, Acc<T>* choice) {
  using A = Acc<T>;
  for_elements(p, p.windows, [&](int64_t plane, int32_t window) {
    Best<A> best = {-kInfinity<A>, -1};
    for (int32_t tap = 0; tap < p.taps; ++tap) {
      const int32_t pixel = p.pixel_of(window, tap);
      best.offer(widen(p.in[plane * p.pixels + max(pixel, 0)]), static_cast<A>(tap), pixel >= 0);
    }
    if (p.out) round_into(p.out[plane * p.windows + window], best.value);
    if (choice) choice[plane * p.windows + window] = best.tap;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    window_max_grad(const __grid_constant__ Problem<T> p, const Acc<T>* choice) {
  for_elements(p, p.pixels, [&](int64_t plane, int32_t pixel) {
    Acc<T> sum = 0;
    p.for_readers(pixel, [&](int64_t window, int64_t tap) {
      const int64_t at = plane * p.windows + window;
      if (choice[at] == static_cast<Acc<T>>(tap)) sum += widen(p.in[at]);
    });
    round_into(p.out[plane * p.pixels + pixel], sum);
  });
}

template <class T, class Kernel, class... Rest>
void launch(Kernel kernel, const Problem<T>& p, int64_t size, const Call& call, Rest... rest) {
  Stream(call.executor)
      .launch(kernel, Team<kBlock>{1}.blocks(p.planes() * size), kBlock, p, rest...);
}

}  // namespace

template <>
void Unfold::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(call, call.inputs[0]);
    if (p.out) launch(unfold<T>, p, p.windows, call);
  });
}

template <>
void Fold::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(call, call.outputs[0]);
    launch(fold<T>, p, p.pixels, call);
  });
}

template <>
void WindowMax::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(call, call.inputs[0]);
    launch(window_max<T>, p, p.windows, call, call.outputs[1].as<Acc<T>>());
  });
}

template <>
void WindowMaxGrad::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(call, call.outputs[0]);
    launch(window_max_grad<T>, p, p.pixels, call, call.inputs[2].as<const Acc<T>>());
  });
}

}  // namespace onnx_ext::windows
